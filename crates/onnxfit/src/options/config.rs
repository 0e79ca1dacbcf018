//! Options as TOML: `--config`, and a run folder's `config.toml`.

use std::path::Path;

use onnxfit_data::Location;
use onnxfit_tasks::Edition;
use onnxfit_train::{OnResume, Settings};
use serde::Deserialize;
use toml::{Table, Value};

use super::{TrainOptions, rules};
use crate::paths::refuse_url;
use crate::{Error, Result};

const MAX_CONFIG_BYTES: u64 = 16 << 20;
/// What a run folder records besides options. Reading a configuration passes over them.
const RECORDS: [&str; 6] = ["model", "data", "model-checksum", "labels-checksum", FACTS, "loss-checksum"];
/// The checksum of what the files beside the model gave, and no option spells out.
const FACTS: &str = "facts-checksum";
/// Runs of the first edition have no such key.
const EDITION: &str = "edition";

pub(super) fn is_record(key: &str) -> bool {
    RECORDS.contains(&key) || key == EDITION
}

/// What tells a resume that it starts from the same model, read in the same way.
#[derive(Clone, Copy, Default)]
pub(crate) struct Checksums {
    pub model: u32,
    pub facts: u32,
}

impl TrainOptions {
    /// Reads a TOML file whose keys are the options' names. A run's `config.toml` is such a file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        refuse_url("--config", path)?;
        let refuse = |cause: String| Error::input(format!("{}: {}", path.display(), cause.trim_end()));
        if path.metadata().is_ok_and(|file| file.len() > MAX_CONFIG_BYTES) {
            return Err(refuse(format!("a configuration may have at most {MAX_CONFIG_BYTES} bytes")));
        }
        let text = std::fs::read_to_string(path).map_err(|error| refuse(error.to_string()))?;
        // The library's own message quotes the whole line, however long.
        let table = text.parse().map_err(|error: toml::de::Error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            refuse(format!("line {}: {}", before.filter(|&byte| byte == b'\n').count() + 1, error.message()))
        });
        Self::from_table(table?).map_err(refuse)
    }

    /// These options, and for each that is not set, that of `fallback`.
    pub fn or(mut self, mut fallback: Self) -> Self {
        if self.common.normalize.is_some() {
            (fallback.common.mean, fallback.common.std) = (None, None);
        }
        self.fill_from(fallback);
        self
    }

    fn from_table(mut table: Table) -> Result<Self, String> {
        let hooks = table.remove("hooks").map(Value::try_into).transpose();
        let options = Self::deserialize(table).map_err(|error| error.message().to_owned())?;
        Ok(Self { hooks: hooks.map_err(|_| "`hooks` must be [[hooks]] tables")?, ..options })
    }

    /// If these options resume a run, fills in what they leave out from that run's settings.
    pub(crate) fn resumed(mut self) -> Result<Self> {
        let Some(folder) = self.out.clone().filter(|_| self.resume == Some(true)) else { return Ok(self) };
        let Some(mut stored) = Settings::stored(&folder)? else { return Ok(self) };
        rules().iter().filter(|rule| !rule.is_inherited).for_each(|rule| _ = stored.remove(&rule.name));
        let refuse = |cause| Error::input(format!("{}/config.toml: {cause}", folder.display()));
        self.common.edition = match stored.get(EDITION) {
            None => Edition::First,
            Some(Value::Integer(2)) => Edition::Second,
            Some(Value::Integer(3)) => Edition::Third,
            Some(other) => return Err(refuse(format!("its `{EDITION}` is {other}, which needs a later onnxfit"))),
        };
        let given = serde_json::to_value(&self).unwrap_or_default();
        let mut inherited = stored.iter().filter(|(key, _)| given[key].is_null() && !RECORDS.contains(&key.as_str()));
        if let Some((key, url)) = inherited.find_map(|(key, value)| Some((key, masked_url(value)?))) {
            let folder = folder.display();
            return Err(Error::input(format!(
                "cannot resume {folder}: the credentials of {url} are never stored, so give `{key}` again"
            )));
        }
        let options = self.or(Self::from_table(stored).map_err(refuse)?);
        // Those that were given have been checked already.
        let in_range = options.common.check_ranges().and_then(|()| options.check_ranges());
        in_range.map_err(|error| refuse(error.to_string()))?;
        Ok(options)
    }

    /// Refuses to resume from another model, which is mostly the run's own result.
    pub(crate) fn check_first_model(&self, checksum: u32) -> Result<()> {
        let Some(folder) = self.out.as_ref().filter(|_| self.resume == Some(true)) else { return Ok(()) };
        let stored = Settings::stored(folder)?.unwrap_or_default();
        let record = |key: &str| stored.get(key).and_then(Value::as_str);
        match record("model-checksum").zip(record("model")) {
            Some((old, model)) if old != format!("{checksum:08x}") => Err(Error::input(format!(
                "cannot resume {}: it started from {model}, whose `model-checksum` was {old}. Give that model as it \
                 was; the trained weights come from the checkpoint",
                folder.display()
            ))),
            _ => Ok(()),
        }
    }

    /// Refuses to resume with other classes or preprocessing, as a model that has moved away from its files would get.
    pub(crate) fn check_first_facts(&self, checksum: u32) -> Result<()> {
        let Some(folder) = self.out.as_ref().filter(|_| self.resume == Some(true)) else { return Ok(()) };
        let stored = Settings::stored(folder)?.unwrap_or_default();
        if stored.get(FACTS).and_then(Value::as_str).is_some_and(|old| old != format!("{checksum:08x}")) {
            return Err(Error::input(format!(
                "cannot resume {}: its classes or its preprocessing have changed. Give the data as it was, and the \
                 files beside the model too, such as config.json and tokenizer.json",
                folder.display()
            )));
        }
        Ok(())
    }

    /// What a run folder records of these resolved options, and what a resume may change of that.
    pub(crate) fn settings(&self, model: &Path, data: &Location, checksums: Checksums) -> Result<Settings> {
        let portable = Self { out: None, resume: None, ..self.clone() };
        let mut table = Table::try_from(portable).map_err(|error| Error::input(format!("an option is {error}")))?;
        let loss = self.common.read_own()?.loss.and_then(|loss| loss.model());
        let records = [
            Some(model.display().to_string()),
            Some(data.to_string()),
            Some(format!("{:08x}", checksums.model)),
            self.common.read_labels()?.map(|names| format!("{:08x}", crc32c::crc32c(names.join("\n").as_bytes()))),
            (self.common.edition > Edition::First).then(|| format!("{:08x}", checksums.facts)),
            loss.map(|model| format!("{:08x}", crc32c::crc32c(&model.to_bytes()))),
        ];
        table.extend(RECORDS.into_iter().zip(records).filter_map(|(key, record)| Some((key.into(), record?.into()))));
        if self.common.edition > Edition::First {
            table.insert(EDITION.into(), (self.common.edition as i64).into());
        }
        // The checksums and the loaders' fingerprints notice changed contents, so the files may move.
        let settings = Settings::new(table).allow(OnResume::Free, ["model", "data"]);
        let allowed = rules().into_iter().filter_map(|rule| Some((rule.on_resume?, rule.name)));
        Ok(allowed.fold(settings, |settings, (rule, name)| settings.allow(rule, [name])))
    }
}

/// A URL in a setting that was stored without its credentials.
fn masked_url(value: &Value) -> Option<&str> {
    match value {
        Value::String(text) => Location::from(text).is_masked().then_some(text),
        Value::Array(items) => items.iter().find_map(masked_url),
        Value::Table(table) => table.values().find_map(masked_url),
        _ => None,
    }
}
