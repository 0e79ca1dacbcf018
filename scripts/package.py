"""Builds the packages of a release for this machine into dist/. Needs Rust, a C compiler and Python 3.11 or later."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"
NOTICES = "THIRD-PARTY-LICENSES.txt"
PARTS = ["wheel", "sdist", "archive", "crates"]
# The crate that holds the font gives only the licence of its code.
FONT = "GNU Unifont (https://unifoundry.com/unifont/) is built in, under the SIL Open Font License 1.1.\n\n"


def run(*command: str | Path) -> None:
    subprocess.run(command, cwd=ROOT, check=True)


def output(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout.strip()


def maturin(target: Path) -> Path:
    """The build back end that pyproject.toml asks for, in an environment of its own."""
    programs = target / "maturin-env" / ("Scripts" if sys.platform == "win32" else "bin")
    if not programs.exists():
        venv.create(programs.parent, with_pip=True)
    requires = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["build-system"]["requires"]
    run(programs / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *requires)
    return programs / "maturin"


def notices(metadata: dict[str, Any]) -> str:
    """The licences of the libraries that are built in, each text once."""
    tree = output("cargo", "tree", "--locked", "--package=onnxfit-python", "--edges=normal", "--prefix=none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    users: dict[str, list[str]] = {}
    for package in metadata["packages"]:
        if package["source"] and (package["name"], f"v{package['version']}") in linked:
            files = sorted(path for path in Path(package["manifest_path"]).parent.rglob("*") if path.is_file())
            starts = ("LICEN", "COPYING", "COPYRIGHT", "NOTICE", "OFL")
            texts = [path.read_text("utf-8", "replace") for path in files if path.name.upper().startswith(starts)]
            for text in texts or [f"Licence: {package['license']}. Authors: {', '.join(package['authors'])}"]:
                source = package["repository"] or "no repository"
                users.setdefault(text.strip(), []).append(f"{package['name']} {package['version']} ({source})")
    return FONT + "".join("\n".join(["=" * 100, *names, "", text, "\n"]) for text, names in users.items())


def build_archive(metadata: dict[str, Any], profile: str, version: str) -> None:
    run("cargo", "build", "--locked", "--profile", profile, "--bin=onnxfit")
    built = Path(metadata["target_directory"], "debug" if profile == "dev" else profile)
    name = f"onnxfit-{version}-{output('rustc', '--print', 'host-tuple')}"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, name)
        shutil.copytree(ROOT / "docs", folder / "docs")
        shutil.copytree(ROOT / "examples/digits", folder / "examples/digits")
        shutil.copy(built / ("onnxfit.exe" if sys.platform == "win32" else "onnxfit"), folder)
        for file in ["README.md", "CHANGELOG.md", "LICENSE-APACHE", "LICENSE-MIT"]:
            shutil.copy(ROOT / file, folder)
        (folder / NOTICES).write_text(notices(metadata), "utf-8")
        shutil.make_archive(str(DIST / name), "zip" if sys.platform == "win32" else "gztar", temporary, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--profile", default="release", help="Cargo's profile (default: release)")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"{unknown[0]} is none of {', '.join(PARTS)}")

    metadata = json.loads(output("cargo", "metadata", "--locked", "--format-version=1"))
    target = Path(metadata["target_directory"])
    ours = {package["name"]: package["version"] for package in metadata["packages"] if not package["source"]}
    DIST.mkdir(exist_ok=True)
    if "wheel" in parts:
        (ROOT / "python/onnxfit" / NOTICES).write_text(notices(metadata), "utf-8")
        run(maturin(target), "build", "--profile", arguments.profile, "--out", DIST)
    if "sdist" in parts:
        run(maturin(target), "sdist", "--out", DIST)
    if "archive" in parts:
        build_archive(metadata, arguments.profile, ours["onnxfit"])
    if "crates" in parts:
        run("cargo", "package", "--locked", "--workspace", "--exclude=onnxfit-python", "--no-verify", "--no-metadata")
        for name, version in ours.items():
            if name != "onnxfit-python":
                shutil.copy(target / f"package/{name}-{version}.crate", DIST)
    print(*sorted(DIST.iterdir()), sep="\n")


if __name__ == "__main__":
    main()
