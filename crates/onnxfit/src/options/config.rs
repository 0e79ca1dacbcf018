//! Options as TOML: `--config`, and a run folder's `config.toml`.

use std::path::Path;

use clap::{Args, Command, FromArgMatches};
use onnxfit_data::Location;
use onnxfit_tasks::Edition;
use onnxfit_train::{OnResume, Settings};
use serde::{Deserialize, Deserializer};
use toml::{Table, Value};

use super::{EvalOptions, LIST, TrainOptions, rules};
use crate::paths::refuse_url;
use crate::{Error, Result};

const MAX_CONFIG_BYTES: u64 = 16 << 20;
/// What a run folder records besides options. Reading a configuration passes over them.
const RECORDS: [&str; 6] = ["model", "data", "model-checksum", "labels-checksum", FACTS, "loss-checksum"];
/// The checksum of what the files beside the model gave, and no option spells out.
const FACTS: &str = "facts-checksum";
/// Runs of the first edition have no such key.
const EDITION: &str = "edition";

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
        table.retain(|key, _| !RECORDS.contains(&key) && key != EDITION);
        let hooks = table.remove("hooks").map(Value::try_into).transpose();
        Ok(Self { hooks: hooks.map_err(|_| "`hooks` must be [[hooks]] tables")?, ..parsed(table)? })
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
        Ok(self.or(Self::from_table(stored).map_err(refuse)?))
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
        let records = [
            Some(model.display().to_string()),
            Some(data.to_string()),
            Some(format!("{:08x}", checksums.model)),
            self.common.read_labels()?.map(|names| format!("{:08x}", crc32c::crc32c(names.join("\n").as_bytes()))),
            (self.common.edition > Edition::First).then(|| format!("{:08x}", checksums.facts)),
            self.common.read_own()?.loss.map(|loss| format!("{:08x}", crc32c::crc32c(&loss.model().to_bytes()))),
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

/// Reads the keys and values of a configuration file from any format.
impl<'de> Deserialize<'de> for TrainOptions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_table(Table::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for EvalOptions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parsed(Table::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// Keys go through the command line's parser, so that both take the same values and give the same messages.
fn parsed<Options: Args + FromArgMatches>(table: Table) -> Result<Options, String> {
    let mut command = Options::augment_args(Command::new("").no_binary_name(true).disable_help_flag(true));
    let mut arguments = Vec::new();
    for (key, value) in table {
        let name = key.replace('_', "-");
        let Some(known) = command.get_arguments().find(|argument| argument.get_long() == Some(&name)) else {
            let error = command.try_get_matches_from_mut([format!("--{name}")]).err();
            let similar = error.and_then(|error| Some(error.get(clap::error::ContextKind::SuggestedArg)?.to_string()));
            // Python takes only underscores, and a file takes either.
            let hint =
                similar.map(|flag| format!("; did you mean `{}`?", flag.trim_start_matches('-').replace('-', "_")));
            return Err(format!("there is no option `{key}`{}", hint.unwrap_or_default()));
        };
        let is_one_list = known.get_value_names().is_some_and(|names| names == [LIST]);
        let words = value.clone().try_into::<Vec<String>>().ok().filter(|_| is_one_list);
        let value = words.map_or(value, |words| words.join(",").into());
        // An item of a list is whole, even if it holds a comma.
        if value.is_array() && known.get_value_delimiter().is_some() {
            let id = known.get_id().clone();
            command = command.mut_arg(id, |argument| argument.value_delimiter(None));
        }
        for item in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
            arguments.push(match item {
                Value::String(text) => format!("--{name}={text}"),
                Value::Table(_) | Value::Array(_) => return Err(format!("`{key}` cannot be {item}")),
                _ => format!("--{name}={item}"),
            });
        }
    }
    let parsed = command.try_get_matches_from(arguments).and_then(|matches| Options::from_arg_matches(&matches));
    parsed
        .map_err(|error| error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned())
}
