//! Where `huggingface_hub` keeps its files, by its environment variables.

use std::env;
use std::path::PathBuf;

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}

fn path_in(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| user_home().join(rest)))
}

/// The path in the first of these variables that is set, or else this entry of `HF_HOME`.
pub(crate) fn location(variables: &[&str], entry: &str) -> PathBuf {
    let caches = || path_in("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    let home = || path_in("HF_HOME").unwrap_or_else(|| caches().join("huggingface"));
    variables.iter().find_map(|name| path_in(name)).unwrap_or_else(|| home().join(entry))
}

/// The folder for what onnxfit makes from the hub's files.
pub fn assets_folder() -> PathBuf {
    location(&["HF_ASSETS_CACHE"], "assets").join("onnxfit")
}
