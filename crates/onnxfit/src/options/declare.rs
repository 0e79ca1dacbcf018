//! The macro that turns each option's one entry into a field, a flag, a setter, a check and a rule.

/// An entry is `name(what its setter takes): what it holds`, with `by list` before the colon if it holds several values.
/// Above it stand its help, clap's `#[arg]`, and then any of these, in this order:
///
/// - `#[range(f)]`: what says whether a value is allowed.
/// - `#[default(value)]`: a training option's default, if that depends on neither the model nor the data.
/// - `#[rule(calls)]`: the methods of [`Rule`](super::Rule) that apply. Without any, a resume may not change it.
macro_rules! options {
    (
        both { $(
            $(#[doc = $doc:literal])* #[arg($($arg:tt)*)]
            $(#[range($range:expr)])? $(#[rule($($rule:tt)*)])?
            $name:ident($given:ty) $(by $list:ident)?: $ty:ty,
        )* }
        train { $(
            $(#[doc = $t_doc:literal])* #[arg($($t_arg:tt)*)]
            $(#[range($t_range:expr)])? $(#[default($t_default:expr)])? $(#[rule($($t_rule:tt)*)])?
            $t_name:ident($t_given:ty) $(by $t_list:ident)?: $t_ty:ty,
        )* }
    ) => {
        /// The options of [`evaluate`](crate::evaluate) and [`predict`](crate::predict).
        #[derive(Clone, Debug, Default, clap::Args, serde::Serialize)]
        #[serde(rename_all = "kebab-case")]
        #[non_exhaustive]
        #[must_use]
        pub struct EvalOptions {
            $($(#[doc = $doc])* #[arg(long, $($arg)*)] pub(crate) $name: Option<$ty>,)*
            /// The latest, unless a run is resumed that began in an earlier one.
            #[arg(skip)]
            #[serde(skip)]
            pub(crate) edition: onnxfit_tasks::Edition,
            /// The memory limit of a training run, which its workers on this machine share.
            #[arg(skip)]
            #[serde(skip)]
            pub(crate) shared_limit: Option<onnxfit_runtime::memory::MemoryLimit>,
            #[arg(skip)]
            #[serde(skip)]
            pub(crate) usage: crate::device::Usage,
            /// The loss and the metrics that a program gave.
            #[arg(skip)]
            #[serde(skip)]
            pub(crate) own: onnxfit_tasks::own::Own,
        }

        /// The options of [`train`](crate::train). What is not set follows from the model and the data.
        #[derive(Clone, Debug, Default, clap::Args, serde::Serialize)]
        #[serde(rename_all = "kebab-case")]
        #[non_exhaustive]
        #[must_use]
        pub struct TrainOptions {
            #[command(flatten)]
            #[serde(flatten)]
            pub(crate) common: EvalOptions,
            $($(#[doc = $t_doc])* #[arg(long, $($t_arg)*)] pub(crate) $t_name: Option<$t_ty>,)*
            /// The `[[hooks]]` tables of a configuration file.
            #[arg(skip)]
            pub(crate) hooks: Option<Vec<toml::Table>>,
        }

        /// The options whose default depends on neither the model nor the data, settled.
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct General {
            $($(pub $t_name: declare::type_of!($t_default, $t_ty),)?)*
        }

        /// The rules of all options, in their order.
        pub(crate) fn rules() -> Vec<Rule> {
            vec![$(Rule::new(stringify!($name))$(.$($rule)*)?,)* $(Rule::new(stringify!($t_name))$(.$($t_rule)*)?,)*]
        }

        /// The name, the type and the help of each option: those of both kinds, and those of training.
        #[cfg(test)]
        pub(crate) const ENTRIES: [&[[&str; 3]]; 2] = [
            &[$([stringify!($name), stringify!($ty), concat!($($doc),*)],)*],
            &[$([stringify!($t_name), stringify!($t_ty), concat!($($t_doc),*)],)*],
        ];

        impl EvalOptions {
            const NAMES: &[&str] = &[$(stringify!($name)),*];

            /// Sets the option of this name, and says whether there is one.
            fn set(&mut self, name: &str, value: &serde_json::Value) -> Result<bool, String> {
                match name {
                    $(stringify!($name) => self.$name = declare::read!(value $(by $list)?; $($arg)*)?,)*
                    _ => return Ok(false),
                }
                Ok(true)
            }

            fn check_ranges(&self) -> crate::Result<()> {
                $($(rules::check(stringify!($name), self.$name, $range)?;)?)*
                Ok(())
            }

            /// No option is set.
            pub fn new() -> Self {
                Self::default()
            }

            $($(#[doc = $doc])* pub fn $name(mut self, value: $given) -> Self {
                $(let value: $ty = $list(value);)?
                self.$name = Some(value.into());
                self
            })*
        }

        impl TrainOptions {
            const NAMES: &[&str] = &[$(stringify!($t_name)),*];

            /// As [`EvalOptions::set`], for the options that are only for training.
            fn set(&mut self, name: &str, value: &serde_json::Value) -> Result<bool, String> {
                match name {
                    $(stringify!($t_name) => self.$t_name = declare::read!(value $(by $t_list)?; $($t_arg)*)?,)*
                    _ => return Ok(false),
                }
                Ok(true)
            }

            /// No option is set.
            pub fn new() -> Self {
                Self::default()
            }

            $($(#[doc = $t_doc])* pub fn $t_name(mut self, value: $t_given) -> Self {
                $(let value: $t_ty = $t_list(value);)?
                self.$t_name = Some(value.into());
                self
            })*

            $($(#[doc = $doc])* pub fn $name(mut self, value: $given) -> Self {
                $(let value: $ty = $list(value);)?
                self.common.$name = Some(value.into());
                self
            })*

            fn check_ranges(&self) -> crate::Result<()> {
                $($(rules::check(stringify!($t_name), self.$t_name, $t_range)?;)?)*
                Ok(())
            }

            pub(crate) fn general(&self) -> General {
                General {
                    $($($t_name: self.$t_name.unwrap_or($t_default),)?)*
                }
            }

            /// Sets each option that has a fixed default and is not given.
            pub(crate) fn spell_out_general(&mut self) {
                $($(self.$t_name.get_or_insert($t_default);)?)*
            }

            fn fill_from(&mut self, other: Self) {
                $(self.$t_name = self.$t_name.take().or(other.$t_name);)*
                $(self.common.$name = self.common.$name.take().or(other.common.$name);)*
                self.hooks = self.hooks.take().or(other.hooks);
            }
        }
    };
}

/// Gives its second argument. Naming the first lets a repetition cover only the entries that have one.
macro_rules! type_of {
    ($default:expr, $ty:ty) => {
        $ty
    };
}

/// Reads a typed value for an entry with these arguments of `#[arg]`.
macro_rules! read {
    ($value:ident by list; $($arg:tt)*) => {
        typed::list($value, declare::spelling_of!($($arg)*), declare::parser_of!($($arg)*))
    };
    ($value:ident; $($arg:tt)*) => {
        typed::one($value, declare::spelling_of!($($arg)*), declare::parser_of!($($arg)*))
    };
}

macro_rules! parser_of {
    (value_parser = $parser:expr $(, $($rest:tt)*)?) => { $parser };
    ($other:tt $($rest:tt)*) => { declare::parser_of!($($rest)*) };
    () => { str::parse };
}

macro_rules! spelling_of {
    (value_delimiter $($rest:tt)*) => { typed::Spelling::Delimited };
    (LIST $($rest:tt)*) => { typed::Spelling::Words };
    ($other:tt $($rest:tt)*) => { declare::spelling_of!($($rest)*) };
    () => { typed::Spelling::Whole };
}

pub(super) use {options, parser_of, read, spelling_of, type_of};
