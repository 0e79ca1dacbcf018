//! The model that a run starts from: the user's own file, one from the hub, or a starter.
//!
//! A resume needs that model again, byte for byte. The hub's files change, and so may starters from one release to the
//! next, so the run folder keeps a copy of all but the user's own.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use onnxfit_data::{Location, OpenOptions};
use onnxfit_error::os::synced_if_possible;
use onnxfit_hub::{Fetched, Reference, Watcher, is_plain_path};
use onnxfit_starters::{Built, Recipe, Starter, Wishes};
use onnxfit_train::{Launcher, Settings};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tracing::subscriber::{NoSubscriber, with_default};

use crate::inspection::{open_without_model, seems_model};
use crate::model_files::{self, ONNX_FILE};
use crate::paths::check_order;
use crate::{Error, ErrorKind, EvalOptions, ImageSize, Result, Task, TrainOptions};

/// The folder of the copy, in the run folder.
const KEPT: &str = ".start";
const MANIFEST: &str = "start.json";
/// Settings are also looked for one folder above a model, so the files lie a folder deeper than they need to.
const FILES: &str = "files";
/// What `config.toml` has for the model of a run that was given none.
const STARTER: &str = "the starter";

#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    /// What `config.toml` records as the model.
    pub name: PathBuf,
    /// A starter's name and licence.
    title: Option<String>,
    folder: PathBuf,
    /// Relative to the folder, the model first. With none, the model is the user's file of that name.
    files: Vec<String>,
    /// Holds a starter that was built, for as long as a worker may need it.
    #[serde(skip)]
    _temporary: Option<TempDir>,
    #[serde(skip)]
    is_kept: bool,
    /// The options that suit a starter, for those that are not given.
    recipe: Recipe,
}

impl Start {
    /// The `launcher` is changed so that its workers start from the same files, and neither choose nor fetch again.
    pub fn find(
        (model, data): (Option<&Path>, &Location),
        options: &TrainOptions,
        watcher: Watcher,
        launcher: &mut Launcher,
    ) -> Result<Self> {
        match model {
            Some(model) => check_order(model, data)?,
            None => refuse_model_as_data(data)?,
        }
        let name = model.unwrap_or(Path::new(STARTER));
        // A worker runs the whole program again, and that may hold other runs.
        let run = format!("{name:?} {data} {}", serde_json::to_string(options).unwrap_or_default());
        let variable = format!("ONNXFIT_START_{:08X}", crc32c::crc32c(run.as_bytes()));
        if let Some(inherited) = env::var(&variable).ok().and_then(|text| serde_json::from_str(&text).ok()) {
            return Ok(inherited);
        }
        let start = match (Self::kept(name, options)?, model) {
            (Some(kept), _) => kept,
            (None, Some(model)) => Self::new(model, model_files::resolve(model, watcher)?),
            (None, None) => Self::starter(data, options, watcher)?,
        };
        if let Some(text) = serde_json::to_string(&start).ok().filter(|_| !start.files.is_empty()) {
            *launcher = launcher.clone().env(variable, text);
        }
        Ok(start)
    }

    fn new(name: &Path, fetched: Option<Fetched>) -> Self {
        let (folder, files) = fetched.map(|fetched| (fetched.folder, fetched.files)).unwrap_or_default();
        Self {
            name: name.into(),
            title: None,
            folder,
            files,
            _temporary: None,
            is_kept: false,
            recipe: Recipe::default(),
        }
    }

    /// The copy in the folder of the run that is to be resumed, if that began with a model of this name.
    fn kept(name: &Path, options: &TrainOptions) -> Result<Option<Self>> {
        let Some(run) = options.out.as_ref().filter(|_| options.resume == Some(true)) else { return Ok(None) };
        let Some(settings) = Settings::stored(run)? else { return Ok(None) };
        let manifest = fs::read(run.join(KEPT).join(MANIFEST)).ok();
        let kept = manifest.and_then(|manifest| serde_json::from_slice::<Self>(&manifest).ok()).filter(|kept| {
            let is_there = |file: &String| is_plain_path(file) && run.join(KEPT).join(FILES).join(file).is_file();
            // A path may hold another model by now, and that is for the checksum to find.
            let is_remote = name == Path::new(STARTER) || Reference::parse(name).is_ok_and(|hub| hub.is_some());
            is_remote && kept.name == name && !kept.files.is_empty() && kept.files.iter().all(is_there)
        });
        let first = settings.get("model").and_then(toml::Value::as_str).unwrap_or(STARTER);
        if kept.is_none() && name == Path::new(STARTER) && first != STARTER {
            let run = run.display();
            return Err(Error::input(format!(
                "cannot resume {run}: it started from {first}, so give that as the model"
            )));
        }
        Ok(kept.map(|kept| Self { folder: run.join(KEPT).join(FILES), is_kept: true, ..kept }))
    }

    fn starter(data: &Location, options: &TrainOptions, watcher: Watcher) -> Result<Self> {
        let EvalOptions { task, image_size, channels, .. } = options.common;
        let wishes = Wishes {
            seed: options.general().seed,
            classifies: task.map(|task| task != Task::Regress),
            image_size: image_size.and_then(sides),
            channels: channels.map(|channels| channels.count()),
        };
        // The run opens the data again, and says then what there is to say of it.
        let starter = with_default(NoSubscriber::default(), || {
            let base = OpenOptions::new().split_by(options.group.clone(), options.time.clone());
            let opened = open_without_model(data, base, &options.common)?;
            onnxfit_starters::choose(&opened, &data.to_string(), wishes)
        });
        match starter? {
            Starter::Pretrained(model) => {
                let reference = Reference::main(model.repository);
                let title = format!("{} ({reference}, licence {})", model.name, model.licence);
                let fetched = onnxfit_hub::fetch_files(&reference, model.files, watcher).map_err(|error| {
                    Error::new(error.kind(), format_args!("the starter for {data} is {title}, but {error}"))
                })?;
                Ok(Self { title: Some(title), ..Self::new(STARTER.as_ref(), Some(model_files::with_graph(fetched)?)) })
            }
            Starter::Built(Built { name, model, recipe }) => {
                let failed = |cause| Error::write(&env::temp_dir(), cause);
                let temporary = tempfile::Builder::new().prefix("onnxfit-starter-").tempdir().map_err(failed)?;
                let folder = temporary.path().join(FILES);
                fs::create_dir(&folder).map_err(failed)?;
                model.save(folder.join(ONNX_FILE))?;
                let title = Some(format!("{name}, built for this data with fresh weights (no licence applies)"));
                let start = Self::new(STARTER.as_ref(), Some(Fetched { folder, files: vec![ONNX_FILE.into()] }));
                Ok(Self { title, _temporary: Some(temporary), recipe, ..start })
            }
        }
    }

    /// The ONNX file.
    pub fn path(&self) -> PathBuf {
        self.files.first().map_or(self.name.clone(), |model| self.folder.join(model))
    }

    /// Names a starter, and fills in its recipe. Whoever names an optimizer, as a stored run does, gets nothing added.
    pub fn introduce(&self, options: &mut TrainOptions) {
        self.title.iter().for_each(|title| tracing::info!("starter: {title}"));
        if options.optimizer.is_none() {
            let Recipe { epochs, lr, weight_decay, label_smoothing } = self.recipe;
            let has_length = options.steps.is_some() || options.time_limit.is_some_and(|seconds| seconds > 0.0);
            options.epochs = options.epochs.or(epochs.filter(|_| !has_length));
            options.lr = options.lr.or(lr);
            options.weight_decay = options.weight_decay.or(weight_decay);
            options.label_smoothing = options.label_smoothing.or(label_smoothing);
        }
    }

    /// Puts the copy into a run folder that this process has claimed.
    pub fn keep_in(&self, run: &Path) -> Result<()> {
        if self.is_kept || self.files.is_empty() {
            return Ok(());
        }
        let kept = run.join(KEPT);
        let copy = || -> io::Result<()> {
            // An earlier run's may be left, if its visible files were removed.
            if kept.exists() {
                fs::remove_dir_all(&kept)?;
            }
            for file in &self.files {
                let path = kept.join(FILES).join(file);
                fs::create_dir_all(path.parent().unwrap_or(&kept))?;
                let mut copy = fs::File::create(&path)?;
                io::copy(&mut fs::File::open(self.folder.join(file))?, &mut copy)?;
                synced_if_possible(copy.sync_all())?;
            }
            // It comes last, so a copy that was cut off has none.
            let manifest = Self { title: self.title.clone(), files: self.files.clone(), ..Self::new(&self.name, None) };
            fs::write(kept.join(MANIFEST), serde_json::to_vec(&manifest)?)
        };
        copy().map_err(|cause| Error::new(ErrorKind::System, format_args!("cannot write {}: {cause}", kept.display())))
    }
}

/// The height and the width, as the option spells them.
fn sides(size: ImageSize) -> Option<[usize; 2]> {
    let text = serde_json::json!(size).to_string().replace('"', "");
    let (height, width) = text.split_once('x').unwrap_or((&text, &text));
    Some([height.parse().ok()?, width.parse().ok()?]).filter(|sides| !sides.contains(&0))
}

/// With one path and no more, a model is likelier to lack its data than to be it.
fn refuse_model_as_data(data: &Location) -> Result<()> {
    if data.is_stored() && seems_model(data.expose_secret()) {
        return Err(Error::input(format!("{data} is a model, and the data is missing: onnxfit train [MODEL] DATA")));
    }
    Ok(())
}
