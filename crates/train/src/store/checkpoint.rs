//! The checkpoint format: a folder of safetensors files, the run's state, and a manifest of their checksums.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use onnxfit_error::os::is_in_use;
use onnxfit_tensor::{DType, Tensor};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::files::{Staging, names_in, rename, sync};
use super::folder::{CHECKPOINTED, CHECKPOINTS};
use crate::{Error, Result, Tensors};

const VERSION: u32 = 2;
const MANIFEST: &str = "manifest.json";
const STATE: &str = "state.json";

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    files: BTreeMap<String, Digest>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Digest {
    bytes: u64,
    crc32c: u32,
}

impl Digest {
    fn of(path: &Path) -> io::Result<Self> {
        let mut checksum = crc32c::Crc32cWriter::new(io::sink());
        let bytes = io::copy(&mut BufReader::with_capacity(1 << 16, File::open(path)?), &mut checksum)?;
        Ok(Self { bytes, crc32c: checksum.crc32c() })
    }
}

/// Gives the tensors of one file. It is called on the writing thread, so that only one file's are unpacked at a time.
pub type Part = Box<dyn FnOnce() -> Result<Tensors> + Send>;

/// What a checkpoint is written from.
pub struct Contents {
    pub step: u64,
    pub state: Value,
    pub parts: Vec<(String, Part)>,
    pub copies_best_file: bool,
}

impl Contents {
    /// Publishes a checkpoint in the run folder `root`, and keeps the newest `keep`.
    pub fn write(self, root: &Path, best_name: &str, keep: usize) -> Result<PathBuf> {
        let staging = Staging::new(root)?;
        let staged = |name: &str| staging.path().join(name);
        write_json(&staged(STATE), &self.state)?;
        let usual = fs::metadata(staged(STATE)).map_err(Error::io("read", &staged(STATE)))?.permissions();
        for (name, tensors) in self.parts {
            let path = staged(&format!("{name}.safetensors"));
            write_tensors(&path, &tensors()?)?;
            // safetensors leaves its files private to their owner. Some file systems have no permissions to set.
            let _ = fs::set_permissions(&path, usual.clone());
        }
        if self.copies_best_file {
            copy_model(best_name, root, staging.path())?;
        }
        let mut files = BTreeMap::new();
        for name in names_in(staging.path())? {
            let path = staged(&name);
            sync(&path)?;
            files.insert(name, Digest::of(&path).map_err(Error::io("read", &path))?);
        }
        write_json(&staged(MANIFEST), &Manifest { version: VERSION, files })?;
        sync(&staged(MANIFEST))?;
        sync(staging.path())?;

        let folder = root.join(CHECKPOINTS);
        let earlier = list(&folder)?;
        // A rename cannot replace a folder, so a second checkpoint of one step takes another name.
        let revision = earlier.iter().filter(|old| old.step == self.step).map(|old| old.revision + 1).max();
        let suffix = revision.map_or(String::new(), |revision| format!("-{revision}"));
        let path = folder.join(format!("step-{:08}{suffix}", self.step));
        let published = fs::create_dir_all(&folder).and_then(|()| rename(staging.path(), &path));
        published.map_err(Error::io("write", &path))?;
        sync(&folder)?;
        let marker = root.join(CHECKPOINTED);
        File::create(&marker).map_err(Error::io("write", &marker))?;
        sync(root)?;

        let (replaced, others): (Vec<_>, Vec<_>) = earlier.into_iter().partition(|old| old.step == self.step);
        let surplus = others.iter().skip(keep.checked_sub(1).unwrap_or(usize::MAX));
        for old in replaced.iter().chain(surplus) {
            // Moved away first, so that a kill leaves no half checkpoint.
            let bin = Staging::new(root)?;
            match fs::rename(&old.path, bin.path().join("old")) {
                // Another program is reading it. The next checkpoint tries again.
                Err(error) if is_in_use(&error) => {}
                moved => moved.map_err(Error::io("remove", &old.path))?,
            }
        }
        Ok(path)
    }
}

/// A published checkpoint.
pub struct Checkpoint {
    step: u64,
    revision: u64,
    path: PathBuf,
}

impl Checkpoint {
    /// The newest checkpoint of the run in `root` whose checksums hold. Damaged newer ones are set aside.
    ///
    /// `None` means that the run never had one, so that starting over loses nothing that could be kept.
    pub fn newest_sound(root: &Path) -> Result<Option<Self>> {
        let folder = root.join(CHECKPOINTS);
        let mut damaged: Vec<(Self, Error)> = Vec::new();
        for checkpoint in list(&folder)? {
            match checkpoint.verify() {
                Err(error @ Error::Damaged { .. }) => damaged.push((checkpoint, error)),
                Err(error) => return Err(error),
                Ok(()) => {
                    for (newer, error) in damaged {
                        tracing::warn!("{error}; falling back to the checkpoint of step {}", checkpoint.step);
                        let aside = newer.path.with_extension("damaged");
                        let _ = fs::remove_dir_all(&aside);
                        rename(&newer.path, &aside).map_err(Error::io("rename", &newer.path))?;
                    }
                    return Ok(Some(checkpoint));
                }
            }
        }
        let problem = match damaged.first() {
            Some((_, error)) => format!("{error}, and no earlier one is sound"),
            None if root.join(CHECKPOINTED).exists() => "its checkpoints have been removed".into(),
            None => return Ok(None),
        };
        let advice = "To go on from its last model, give that as the model of a new run";
        Err(Error::input(format!("cannot resume {}: {problem}. {advice}", root.display())))
    }

    fn verify(&self) -> Result<()> {
        let path = self.path.join(MANIFEST);
        let manifest: Value = read_json(&path)?;
        if let Ok(version) = u32::deserialize(&manifest["version"])
            && version > VERSION
        {
            return Err(Error::LaterFormat { path, version });
        }
        let manifest = Manifest::deserialize(manifest).map_err(|error| Error::damaged(&path, error))?;
        let present = names_in(&self.path)?;
        let is_ours = |name: &&String| *name == STATE || name.ends_with(".safetensors");
        if let Some(name) = present.iter().filter(is_ours).find(|name| !manifest.files.contains_key(*name)) {
            return Err(Error::damaged(&path, format!("it does not list {name}")));
        }
        for (name, digest) in manifest.files {
            if !present.contains(&name) {
                return Err(Error::damaged(&self.path, format!("{name} is missing")));
            }
            let path = self.path.join(name);
            if Digest::of(&path).map_err(Error::io("read", &path))? != digest {
                return Err(Error::damaged(&path, "its size or checksum is not the one in the manifest"));
            }
        }
        Ok(())
    }

    pub fn state<T: DeserializeOwned>(&self) -> Result<T> {
        read_json(&self.path.join(STATE))
    }

    pub fn tensors(&self, part: &str) -> Result<Tensors> {
        let path = self.path.join(format!("{part}.safetensors"));
        let bytes = fs::read(&path).map_err(Error::io("read", &path))?;
        let file = SafeTensors::deserialize(&bytes).map_err(|error| Error::damaged(&path, error))?;
        let mut tensors = Tensors::new();
        for (name, view) in file.iter() {
            let dtype = DType::ALL.iter().find(|&&dtype| stored_dtype(dtype) == view.dtype());
            let dtype = dtype.ok_or_else(|| Error::damaged(&path, format!("`{name}` has type {}", view.dtype())))?;
            tensors.insert(name.to_owned(), Tensor::from_bytes(*dtype, view.shape(), view.data())?);
        }
        Ok(tensors)
    }

    /// Puts back the best model as of this checkpoint, since the steps that gave a later one may not be repeated.
    pub fn restore_best_model(&self, root: &Path, file_name: &str) -> Result<()> {
        let staging = Staging::new(root)?;
        copy_model(file_name, &self.path, staging.path())?;
        staging.publish_files(root, file_name)
    }
}

/// The checkpoints in `folder`, newest first.
fn list(folder: &Path) -> Result<Vec<Checkpoint>> {
    let parse = |name: &String| {
        let numbers = name.strip_prefix("step-")?;
        let (step, revision) = numbers.split_once('-').unwrap_or((numbers, "0"));
        Some(Checkpoint { step: step.parse().ok()?, revision: revision.parse().ok()?, path: folder.join(name) })
    };
    let mut checkpoints: Vec<_> = names_in(folder)?.iter().filter_map(parse).collect();
    checkpoints.sort_by_key(|checkpoint| std::cmp::Reverse((checkpoint.step, checkpoint.revision)));
    Ok(checkpoints)
}

/// Copies a model and the files named after it. A link would let harm to one copy reach them all.
fn copy_model(file_name: &str, from: &Path, to: &Path) -> Result<()> {
    for name in names_in(from)? {
        if name.starts_with(file_name) && from.join(&name).is_file() {
            fs::copy(from.join(&name), to.join(&name)).map_err(Error::io("write", &to.join(&name)))?;
        }
    }
    Ok(())
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    fs::write(path, serde_json::to_vec(value)?).map_err(Error::io("write", path))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    if !path.is_file() {
        return Err(Error::damaged(path, "it is missing"));
    }
    let bytes = fs::read(path).map_err(Error::io("read", path))?;
    serde_json::from_slice(&bytes).map_err(|error| Error::damaged(path, error))
}

fn write_tensors(path: &Path, tensors: &Tensors) -> Result<()> {
    let views = tensors.iter().map(|(name, tensor)| (name, View(tensor)));
    safetensors::serialize_to_file(views, None, path).map_err(|error| match error {
        SafeTensorError::IoError(error) => Error::io("write", path)(error),
        error => Error::other(error),
    })
}

struct View<'a>(&'a Tensor);

impl safetensors::View for View<'_> {
    fn dtype(&self) -> Dtype {
        stored_dtype(self.0.dtype())
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.0.bytes().into()
    }

    fn data_len(&self) -> usize {
        self.0.bytes().len()
    }
}

fn stored_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::U8 => Dtype::U8,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::Bool => Dtype::BOOL,
        other => unreachable!("{other} has no stored type"),
    }
}
