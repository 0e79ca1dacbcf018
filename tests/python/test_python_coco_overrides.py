"""Code that changes a step of pycocotools gets the same numbers from `onnxfit.coco`."""

import copy
import functools
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pycocotools._mask
import pycocotools.mask
import pytest
from conftest import command
from onnxfit import InputError, coco
from test_python_coco import OURS, THEIRS, assert_same_scores, each_kind, scene, scored


def overlaps(Data, Scorer):
    class Lenient(Scorer):
        def computeIoU(self, imgId, catId):
            return np.sqrt(super().computeIoU(imgId, catId))

        def computeOks(self, imgId, catId):
            return np.sqrt(super().computeOks(imgId, catId))

    return Data, Lenient


def ignored_truths(Data, Scorer):
    class Ignoring(Scorer):
        def _prepare(self):
            super()._prepare()
            for truths in self._gts.values():
                truths[0]["ignore"] = 1

    return Data, Ignoring


def image_results(Data, Scorer):
    class TopOne(Scorer):
        def evaluateImg(self, imgId, catId, aRng, maxDet):
            return super().evaluateImg(imgId, catId, aRng, 1)

    return Data, TopOne


def some_ranges(Data, Scorer):
    class BySize(Scorer):
        def evaluateImg(self, imgId, catId, aRng, maxDet):
            is_whole = aRng == self.params.areaRng[0]
            if not (is_whole and imgId in self.params.imgIds[::2]):
                return super().evaluateImg(imgId, catId, aRng, maxDet if is_whole else 2)

    return Data, BySize


def replaced_annotations(Data, Scorer):
    class Shrunk(Data):
        def createIndex(self):
            super().createIndex()
            self.anns = {key: one | {"area": one["area"] / 9} for key, one in self.anns.items()}

    return Shrunk, Scorer


def own_loop(Data, Scorer):
    """As torchvision's references once did, with a change between the steps."""

    class Looping(Scorer):
        def evaluate(self):
            p = self.params
            self._prepare()
            for found in self._dts.values():
                del found[1::2]
            compare = self.computeOks if p.iouType == "keypoints" else self.computeIoU
            self.ious = {(image, key): compare(image, key) for image in p.imgIds for key in p.catIds}
            places = [(image, key, bounds) for key in p.catIds for bounds in p.areaRng for image in p.imgIds]
            self.evalImgs = [self.evaluateImg(*place, p.maxDets[-1]) for place in places]
            self._paramsEval = copy.deepcopy(p)

    return Data, Looping


def patched_instance(Data, Scorer):
    def make(*arguments):
        scorer = Scorer(*arguments)
        usual = scorer.evaluateImg
        scorer.evaluateImg = functools.wraps(usual)(lambda *place: usual(*place[:3], 1))
        return scorer

    return Data, make


def fewer_annotations(Data, Scorer):
    class Halved(Data):
        def getAnnIds(self, *arguments, **filters):
            return super().getAnnIds(*arguments, **filters)[::2]

    return Halved, Scorer


def own_index(Data, Scorer):
    class Thinned(Data):
        def createIndex(self):
            del self.dataset["annotations"][::2]
            super().createIndex()

    return Thinned, Scorer


@each_kind
@pytest.mark.parametrize(
    "change",
    [
        overlaps,
        ignored_truths,
        image_results,
        some_ranges,
        replaced_annotations,
        own_loop,
        patched_instance,
        fewer_annotations,
        own_index,
    ],
)
def test_an_override_counts_as_it_does_in_pycocotools(tmp_path, kind, change):
    truth, _, results = scene(tmp_path, kind)
    ours, theirs = (scored(change(*library), truth, results, kind) for library in (OURS, THEIRS))
    assert_same_scores(ours, theirs)
    np.testing.assert_equal(ours.evalImgs, theirs.evalImgs)
    plain = scored(OURS, truth, results, kind)
    plain.accumulate()
    assert not np.array_equal(plain.eval["precision"], ours.eval["precision"])


def test_patches_to_the_class_and_to_the_mask_module_count(tmp_path, monkeypatch):
    truth, path, _ = scene(tmp_path, "bbox")
    for owners, name in [((coco.mask, pycocotools.mask), "iou"), ((OURS[1], THEIRS[1]), "computeIoU")]:
        with monkeypatch.context() as patches:
            for owner in owners:
                usual = getattr(owner, name)
                patches.setattr(owner, name, lambda *arguments, usual=usual: np.sqrt(usual(*arguments)))
            assert_same_scores(*(scored(library, truth, path, "bbox", useCats=0) for library in (OURS, THEIRS)))


def test_a_subclass_that_only_adds_methods_is_scored_natively(tmp_path):
    truth, path, _ = scene(tmp_path, "bbox")
    library = [type("Own", (base,), {"extra": lambda self: None}) for base in OURS]
    assert "dataset" not in vars(scored(library, truth, path, "bbox").cocoGt)


@each_kind
def test_results_are_completed_in_the_callers_list_and_later_edits_count(tmp_path, kind):
    path, _, results = scene(tmp_path, kind)
    lists, scorers = [copy.deepcopy(results) for _ in range(2)], []
    for (Data, Scorer), given in zip((OURS, THEIRS), lists, strict=True):
        truth = Data(path)
        scorers.append(Scorer(truth, truth.loadRes(given), kind))
    np.testing.assert_equal(*lists)
    for scorer, given in zip(scorers, lists, strict=True):
        for result in given[::2]:
            result.update(area=5, score=1 - result["score"])
        scorer.evaluate()
    assert_same_scores(*scorers)


@pytest.mark.parametrize("shape", [{"bbox": list("abcd")}, {"bbox": 3}, {"segmentation": {}}, {"keypoints": [1, 2]}])
def test_a_list_of_results_that_cannot_be_completed_is_bad_input(tmp_path, shape):
    path, _, (first, *_) = scene(tmp_path, "bbox")
    with pytest.raises(InputError, match="the results"):
        coco.COCO(path).loadRes([first | {"bbox": None} | shape])


def test_the_private_mask_module_is_there():
    boxes, plain = np.array([[1, 2, 3, 4.5]]), [{"size": [2, 3], "counts": [1, 4, 1]}]
    for ask in [
        lambda m: (m.frBbox(boxes, 9, 7), m.frPoly([[1, 1, 6, 2, 3, 8]], 9, 7), m.frUncompressedRLE(plain, 2, 3)),
        lambda m: m.decode(m.encode(np.asfortranarray(np.eye(3, dtype=np.uint8)[:, :, None]))),
    ]:
        np.testing.assert_equal(ask(coco._mask), ask(pycocotools._mask))
    script = "import onnxfit.coco as c; c.install_as_pycocotools(); import pycocotools._mask as m; assert m is c._mask"
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(InputError, match="4 numbers"):
        coco.mask.iou(np.ones((4, 5)), np.ones((4, 5)), [0] * 5)


@pytest.mark.skipif(sys.platform != "linux", reason="watches the process through /proc")
def test_the_command_survives_a_file_that_is_truncated_while_it_scores(tmp_path):
    truth, path, _ = scene(tmp_path, "bbox")
    entries = Path(path).read_text().strip()[1:-1]
    Path(path).write_text("[" + ",".join([entries] * (40_000_000 // len(entries))) + "]")
    process = subprocess.Popen(command("coco", truth, path, threads=1), stdout=subprocess.DEVNULL)
    # Once it holds a third of the text, it is either reading or parsing.
    while process.poll() is None and int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) < 8000:
        time.sleep(0.001)
    Path(path).write_text("")
    assert process.wait() in (0, 2)
