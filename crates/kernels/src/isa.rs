//! Which vector instructions the kernels use.

use std::fmt;
use std::str::FromStr;

use crate::cache::CACHE_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// An instruction set that this CPU has. No other can be constructed, which makes dispatching on it sound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    level: Level,
    is_bf16: bool,
    cache_bytes: usize,
}

/// A request for an instruction set that is unknown, or that this CPU lacks.
#[derive(Clone, Debug, thiserror::Error)]
#[error("ONNXFIT_ISA is {requested:?}, but the choices on this CPU are {available}")]
pub struct IsaError {
    requested: String,
    available: String,
}

impl From<IsaError> for onnxfit_error::Error {
    fn from(error: IsaError) -> Self {
        Self::wrapping(onnxfit_error::ErrorKind::Input, error)
    }
}

impl Isa {
    /// What this CPU can run, fastest first.
    #[allow(clippy::vec_init_then_push)]
    pub fn available() -> Vec<Self> {
        let mut levels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            if is_x86_feature_detected!("avx512f") {
                levels.push(Level::Avx512);
            }
            levels.push(Level::Avx2);
        }
        #[cfg(target_arch = "aarch64")]
        levels.push(Level::Neon);
        levels.push(Level::Portable);
        levels.into_iter().map(|level| Self { level, is_bf16: false, cache_bytes: *CACHE_BYTES }).collect()
    }

    /// The same instructions, with products that round their operands to bf16, if this CPU can multiply those.
    pub fn with_bf16(self) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if self.level == Level::Avx512 && is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512bf16")
        {
            return Some(Self { is_bf16: true, ..self });
        }
        None
    }

    /// The same instructions, with work cut up for a second-level cache of this size.
    pub fn with_cache(self, cache_bytes: usize) -> Self {
        Self { cache_bytes, ..self }
    }

    /// The floats that a task can count on keeping in that cache: half of it.
    pub(crate) fn cached_floats(self) -> usize {
        (self.cache_bytes / 2 / size_of::<f32>()).max(1)
    }

    /// Whether products may multiply pairs of bf16 numbers.
    pub(crate) fn is_bf16(self) -> bool {
        self.is_bf16
    }

    /// The one that `ONNXFIT_ISA` names, or else the fastest.
    pub fn from_env() -> Result<Self, IsaError> {
        match std::env::var_os("ONNXFIT_ISA") {
            Some(name) if !name.is_empty() => name.to_string_lossy().parse(),
            _ => Ok(Self::available()[0]),
        }
    }

    /// The name that `ONNXFIT_ISA` takes.
    pub fn name(self) -> &'static str {
        match self.level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            #[cfg(target_arch = "aarch64")]
            Level::Neon => "neon",
            Level::Portable => "portable",
        }
    }

    pub(crate) fn level(self) -> Level {
        self.level
    }

    /// Floats in one vector.
    pub(crate) fn lanes(self) -> usize {
        match self.level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => 16,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => 8,
            #[cfg(target_arch = "aarch64")]
            Level::Neon => 4,
            Level::Portable => 4,
        }
    }

    /// Columns in the widest register tile: four vectors with 32 registers, two with 16.
    pub fn panel_width(self) -> usize {
        let vectors = match self.level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => 4,
            #[cfg(target_arch = "aarch64")]
            Level::Neon => 4,
            _ => 2,
        };
        vectors * self.lanes()
    }
}

impl FromStr for Isa {
    type Err = IsaError;

    fn from_str(name: &str) -> Result<Self, IsaError> {
        let available = Self::available();
        let wanted = name.trim().replace(['-', '_'], "");
        available.iter().copied().find(|isa| isa.name().eq_ignore_ascii_case(&wanted)).ok_or_else(|| IsaError {
            requested: name.to_owned(),
            available: available.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", "),
        })
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_and_unknown_ones_list_the_choices() {
        for isa in Isa::available() {
            assert_eq!(isa.name().to_uppercase().parse::<Isa>().unwrap(), isa);
        }
        assert!("mmx".parse::<Isa>().unwrap_err().to_string().ends_with("portable"));
    }
}
