//! How the values of mask files stand for classes.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{ClassMap, MaskImage, VOID};
use crate::dataset::some_of;

/// A gray level of up to 16 bits, a place in a palette, a colour, or an opacity. A gray colour is its level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Written", into = "Written")]
pub struct Code(u32);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Written {
    Level(u16),
    Colour([u8; 3]),
    WithAlpha([u8; 4]),
}

impl From<Written> for Code {
    fn from(written: Written) -> Self {
        match written {
            Written::Level(level) => Self::gray(level),
            Written::Colour(colour) => Self::of(colour),
            Written::WithAlpha([.., alpha]) => Self::of_alpha(alpha),
        }
    }
}

impl From<Code> for Written {
    fn from(code: Code) -> Self {
        let opaque = code.level().map_or(Self::Colour(code.colour()), Self::Level);
        code.alpha().map_or(opaque, |alpha| Self::WithAlpha([0, 0, 0, alpha]))
    }
}

impl Code {
    pub(crate) const CLEAR: Self = Self::of_alpha(0);
    pub(crate) const BLACK: Self = Self::gray(0);

    /// A pixel that holds nothing but its opacity. It looks like that gray level.
    pub(crate) const fn of_alpha(alpha: u8) -> Self {
        Self(u32::from_be_bytes([2, alpha, alpha, alpha]))
    }

    pub(crate) fn alpha(self) -> Option<u8> {
        if let [2, .., alpha] = self.0.to_be_bytes() { Some(alpha) } else { None }
    }

    /// What an opacity stands for: a gray level, unless the masks tell clear from black.
    pub(crate) fn settled(self, keeps_clear: bool) -> Self {
        match self.alpha() {
            Some(..128) if keeps_clear => Self::CLEAR,
            Some(_) if keeps_clear => Self::BLACK,
            Some(alpha) => Self::gray(alpha.into()),
            None => self,
        }
    }

    pub(crate) const fn gray(level: u16) -> Self {
        Self(level as u32)
    }

    pub(crate) const fn of([red, green, blue]: [u8; 3]) -> Self {
        if red == green && green == blue { Self(red as u32) } else { Self(u32::from_be_bytes([1, red, green, blue])) }
    }

    /// `None` for a colour.
    pub fn level(self) -> Option<u16> {
        self.0.try_into().ok()
    }

    /// How it looks.
    pub fn colour(self) -> [u8; 3] {
        match self.0.to_be_bytes() {
            [0, _, 0, level] | [0, _, level, _] => [level; 3],
            [_, colour @ ..] => colour,
        }
    }

    /// The mean squared difference of their channels, on the scale of bytes.
    pub(crate) fn squared_distance(self, other: Self) -> u32 {
        if self != other && [self, other].contains(&Self::CLEAR) && self.alpha().and(other.alpha()).is_none() {
            return u32::from(u8::MAX).pow(2);
        }
        let ([a, b, c], [x, y, z]) = (self.colour(), other.colour());
        let square = |own: u8, other: u8| u32::from(own.abs_diff(other)).pow(2);
        (square(a, x) + square(b, y) + square(c, z)) / 3
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.level(), self.colour()) {
            _ if *self == Self::CLEAR => f.write_str("clear"),
            (Some(level), _) => level.fmt(f),
            (None, [red, green, blue]) => write!(f, "#{red:02x}{green:02x}{blue:02x}"),
        }
    }
}

/// The coding of a set of masks. It serialises, to be stored with a model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MaskCodes {
    /// The value of each class.
    pub classes: Vec<Code>,
    /// The values of pixels that have no class.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub void: Vec<Code>,
    /// Whether any other value counts as the nearest of these.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_soft: bool,
    /// If there is one, the values are places in it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub palette: Vec<[u8; 3]>,
}

impl MaskCodes {
    /// The most classes that masks may have.
    pub const MAX_CLASSES: usize = 1024;

    /// The same, with the values from 0 up for so many classes.
    #[must_use]
    pub fn numbered(&self, count: usize) -> Self {
        let classes = Vec::from_iter((0..count as u16).map(Code::gray));
        let void = self.void.iter().copied().filter(|code| !classes.contains(code)).collect();
        Self { classes, void, ..self.clone() }
    }

    /// The greatest of the classes' values, if they can be indices.
    pub fn greatest_index(&self) -> Option<usize> {
        let levels = self.classes.iter().map(|code| code.level()).collect::<Option<Vec<_>>>()?;
        levels.into_iter().max().map(usize::from).filter(|_| !self.is_soft)
    }

    /// The coding for a head with so many classes, if the masks can be meant for it. A last index beyond them is void.
    pub fn for_count(&self, count: usize) -> Option<Self> {
        let is_one_over = self.classes.len() == count + 1 && self.classes[..count] == self.numbered(count).classes;
        match self.greatest_index().filter(|_| count <= Self::MAX_CLASSES) {
            _ if count == self.classes.len() => Some(self.clone()),
            Some(greatest) if greatest < count => Some(self.numbered(count)),
            Some(greatest) if count > 1 && (greatest == count || is_one_over) => {
                let mut codes = self.numbered(count);
                codes.void.push(Code::gray(greatest as u16));
                Some(codes)
            }
            _ => None,
        }
    }

    /// The coding for a list of so many names. One for each value that occurs makes a void value a class.
    pub fn for_names(&self, count: usize) -> Option<Self> {
        let follow_on = self.classes == self.numbered(self.classes.len()).classes;
        match self.void[..] {
            [void] if count == self.classes.len() + 1 && (follow_on || self.for_count(count).is_none()) => {
                Some(Self { classes: [&self.classes[..], &[void]].concat(), void: Vec::new(), ..self.clone() })
            }
            _ => self.for_count(count),
        }
    }

    /// Whether each class of other masks is one of these, or void here. Void must leave them two, if they have two.
    pub fn includes(&self, other: &Self) -> bool {
        let (exact, is_soft) = (Self { is_soft: false, ..self.clone() }, self.is_soft || other.is_soft);
        let is_near = |own: Code| self.classes.iter().any(|&code| self.looks(code).squared_distance(own) < 100);
        let is_void = |code: Code| exact.class_of(code, other.looks(code), false) == Ok(VOID);
        if other.classes.iter().filter(|&&code| !is_void(code)).count() < other.classes.len().min(2) {
            return false;
        }
        other.classes.iter().all(|&code| {
            let is_blurred = is_soft && other.greatest_index().is_none_or(|greatest| greatest > 16);
            exact.class_of(code, other.looks(code), false).is_ok() || (is_blurred && is_near(other.looks(code)))
        })
    }

    /// Makes void the classes whose names say so, and gives the names of the others.
    pub fn without_void(&mut self, names: &[String]) -> Vec<String> {
        let is_void = |class: usize| match &*names[class].to_lowercase() {
            "void" | "ignore" | "ignored" | "__ignore__" => names.len() > 2,
            // As the first class, this is the background.
            "unlabelled" | "unlabeled" => class > 1,
            _ => false,
        };
        let (void, kept): (Vec<_>, Vec<_>) = (0..names.len()).partition(|&class| is_void(class));
        self.void.extend(void.iter().map(|&class| self.classes[class]));
        self.classes = kept.iter().map(|&class| self.classes[class]).collect();
        kept.iter().map(|&class| names[class].clone()).collect()
    }

    /// The names of classes that have no others.
    pub fn names(&self) -> Vec<String> {
        self.classes.iter().map(Code::to_string).collect()
    }

    /// The class of a value, or [`VOID`]. `shown` is what the value looks like, where it is a place in a palette.
    pub(crate) fn class_of(&self, value: Code, shown: Code, is_lossy: bool) -> Result<u16, String> {
        let known = || {
            let classes = self.classes.iter().zip(0..);
            classes.chain(self.void.iter().map(|code| (code, VOID))).map(|(&code, class)| (code, class))
        };
        let [value, shown] = [value, shown].map(|code| code.settled(known().any(|(own, _)| own == Code::CLEAR)));
        let own = if self.palette.is_empty() { shown } else { value };
        let is_painted = |code: Code| !self.palette.is_empty() && self.looks(code) == shown;
        let found = known().find(|&(code, _)| code == own);
        // Copies of the same masks may have lost their palette, or gained one.
        let found = found.or_else(|| known().find(|&(code, _)| is_painted(code) || (code == value && !self.is_soft)));
        let nearest = || known().min_by_key(|&(code, _)| self.looks(code).squared_distance(shown));
        let found = found.or_else(|| (self.is_soft || is_lossy).then(nearest).flatten());
        let unknown = || format!("its value {own} is none of the classes' values, {}", some_of(&self.classes));
        found.map(|(_, class)| class).ok_or_else(unknown)
    }

    fn looks(&self, code: Code) -> Code {
        code.level().and_then(|index| self.palette.get(usize::from(index))).map_or(code, |&colour| Code::of(colour))
    }

    /// The classes that a mask's file holds. The error says what is wrong with it.
    pub fn read(&self, file: &[u8]) -> Result<ClassMap, String> {
        let mask = MaskImage::decode(file)?;
        let (mut known, mut classes) = (HashMap::new(), Vec::with_capacity(mask.values.len()));
        for run in mask.values.chunk_by(Code::eq) {
            let class = match known.get(&run[0]) {
                Some(&class) => class,
                None => *known.entry(run[0]).or_insert(self.class_of(run[0], mask.shown(run[0]), mask.is_lossy)?),
            };
            classes.resize(classes.len() + run.len(), class);
        }
        Ok(ClassMap { height: mask.height, width: mask.width, classes })
    }

    /// A PNG file of these classes, in this coding.
    pub fn to_png(&self, map: &ClassMap) -> Vec<u8> {
        use png::{BitDepth, ColorType};
        let greatest = self.classes.iter().max().map_or(Some(0), |code| code.level());
        let has_alpha = self.classes.iter().any(|code| code.alpha().is_some());
        let bytes_of = |code: &Code| match (greatest, code.level().unwrap_or(0).to_be_bytes()) {
            _ if has_alpha => code.alpha().map_or([&code.colour()[..], &[255]].concat(), |alpha| vec![0, 0, 0, alpha]),
            (None, _) => code.colour().to_vec(),
            (Some(256..), bytes) => bytes.to_vec(),
            (_, [_, level]) => vec![level],
        };
        let (table, mut pixels) = (Vec::from_iter(self.classes.iter().map(bytes_of)), Vec::new());
        map.classes.iter().for_each(|&class| pixels.extend_from_slice(&table[usize::from(class)]));

        let mut file = Vec::new();
        let mut encoder = png::Encoder::new(&mut file, map.width as u32, map.height as u32);
        match greatest {
            None => encoder.set_color(if has_alpha { ColorType::Rgba } else { ColorType::Rgb }),
            Some(256..) => encoder.set_depth(BitDepth::Sixteen),
            Some(greatest) if !self.palette.is_empty() => {
                let mut palette = self.palette.clone();
                palette.resize(palette.len().clamp(usize::from(greatest) + 1, 256), [0; 3]);
                encoder.set_color(ColorType::Indexed);
                encoder.set_palette(palette.concat());
            }
            _ => {}
        }
        let written = encoder.write_header().and_then(|mut writer| writer.write_image_data(&pixels));
        written.expect("a map is not empty, and writing to memory cannot fail");
        file
    }

    /// A colour to draw each class in: its own, if the masks have colours.
    pub fn colours(&self) -> Vec<Option<[u8; 3]>> {
        let looks = Vec::from_iter(self.classes.iter().map(|&code| self.looks(code)));
        let has_colours = looks.iter().any(|code| code.level().is_none());
        looks.into_iter().map(|code| (has_colours && code != Code::CLEAR).then(|| code.colour())).collect()
    }
}

impl fmt::Display for MaskCodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.classes.iter().max().map(|code| code.level()) {
            _ if !self.palette.is_empty() => "places in a palette",
            Some(Some(greatest)) if usize::from(greatest) <= self.classes.len() => "indices",
            Some(Some(_)) => "gray levels",
            _ => "colours",
        })?;
        if self.is_soft {
            f.write_str(" with soft edges")?;
        }
        if self.void.is_empty() { Ok(()) } else { write!(f, ", where {} is void", some_of(&self.void)) }
    }
}
