//! What the fuzz targets share.

use std::fs;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use onnxfit_data::dense::PixelTarget;
use onnxfit_data::fields::{CellFault, TextCells, TextEncoder, Tokens, printed_as_json, split_words};
use onnxfit_data::{
    Augment, Channels, Dataset, Encoding, Features, ImagePipeline, Loader, LoaderOptions, NamedTensors, ObjectTarget,
    OnBadSample, OpenOptions, Part, Result, Target, TargetKind, Tensor,
};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

/// Parts an input that stands for several files. `seeds.py` writes the same.
const SEPARATOR: &[u8] = b"\n====\n";
/// A few bytes can rightly stand for millions of rows, and the later ones run no new code.
const MAX_BATCHES: usize = 4;

/// The parts of an input, of which there is at least one.
pub fn all_parts(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memmem::find_iter(input, SEPARATOR).chain([input.len()]);
    ends.map(move |end| &input[std::mem::replace(&mut start, end + SEPARATOR.len())..end])
}

/// The first `N` parts of an input. Those that it lacks are empty.
pub fn parts<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut all = all_parts(input);
    std::array::from_fn(|_| all.next().unwrap_or_default())
}

/// This process's own folder. It lies deep, since readers look for files up to two folders above.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> =
        LazyLock::new(|| std::env::temp_dir().join(format!("onnxfit-fuzz-{}/a/b/c", std::process::id())));
    &FOLDER
}

/// Writes a file below [`folder`].
pub fn write(name: &str, contents: &[u8]) -> PathBuf {
    try_write(name, contents).unwrap()
}

/// As [`write`], for a name that may be too long, or taken by a folder.
pub fn try_write(name: &str, contents: &[u8]) -> std::io::Result<PathBuf> {
    let path = folder().join(name);
    fs::write(&path, contents)
        .or_else(|_| fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, contents)))?;
    Ok(path)
}

/// Zipping in the target gives mutated members the right checksums. Their names must differ.
pub fn zipped<'a>(members: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, contents) in members {
        archive.start_file(name, SimpleFileOptions::default().compression_method(CompressionMethod::Stored)).unwrap();
        archive.write_all(contents).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// Gives each chunk of a PNG its right checksum, so that a mutated one is still read. Other files stay as they are.
pub fn with_png_checksums(file: &[u8]) -> Vec<u8> {
    let (mut file, mut at) = (file.to_vec(), 8);
    while let Some(&len) = file.get(at..).and_then(<[u8]>::first_chunk).filter(|_| file.starts_with(b"\x89PNG")) {
        let end = at + 8 + u32::from_be_bytes(len) as usize;
        let Some(checked) = file.get(at + 4..end).filter(|_| end + 4 <= file.len()) else { break };
        let checksum = crc32fast::hash(checked);
        file[end..end + 4].copy_from_slice(&checksum.to_be_bytes());
        at = end + 4;
    }
    file
}

/// Annotations and tables may name any path, and the machine's own files are no part of the test.
pub fn may_leave_the_folder(text: &[u8]) -> bool {
    let is_slash = |byte: u8| matches!(byte, b'/' | b'\\');
    let starts_at_root = |at: usize| {
        let before = text[at.saturating_sub(1)];
        let is_in_tag = before == b'<' || text[at..].starts_with(b"/>");
        is_slash(text[at]) && !before.is_ascii_alphanumeric() && !is_in_tag
    };
    (0..text.len()).any(starts_at_root) || text.windows(2).any(|pair| pair == b"..")
}

/// Lets a library's panic unwind to where onnxfit catches it. A panic in our own code stops the run, caught or not.
pub fn allow_caught_library_panics() {
    let abort = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match panic.location() {
        Some(place) if place.file().contains("crates/") => abort(panic),
        _ => eprintln!("{panic}"),
    }));
}

/// Anything may be refused, but only as bad input.
#[track_caller]
pub fn accepted<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert!(error.is_bad_input(), "{error}")).ok()
}

/// Opens a data set and reads its first batches.
pub fn read(data: &Path, options: &OpenOptions) -> Option<Dataset> {
    let data = accepted(onnxfit_data::open(data, options))?;
    assert!(!data.description().to_string().is_empty());
    let pipeline = ImagePipeline::new(8, 8, Channels::Rgb).augment(Augment::for_objects());
    accepted(encoding(&data, pipeline).and_then(|encoding| read_batches(data.train(), &encoding)));
    Some(data)
}

/// What the task for this data would ask for.
pub fn encoding(data: &Dataset, pipeline: ImagePipeline) -> Result<Encoding> {
    let description = data.description();
    let target = description.target.as_ref().map_or(Target::None, |summary| match summary.kind {
        TargetKind::Classes => Target::Classes(summary.labels()),
        TargetKind::MultiHot => Target::MultiHot,
        TargetKind::PerPosition => summary.mask.map_or(Target::Indices(4), |coding| Target::Mask(4, coding)),
        TargetKind::Real => Target::Real,
        TargetKind::Objects => {
            let objects = ObjectTarget::new(summary.labels()).masks(2);
            let skeleton = description.objects.iter().flat_map(|objects| &objects.skeleton);
            Target::Objects(skeleton.fold(objects, ObjectTarget::keypoints))
        }
        _ => Target::None,
    });
    let pixels = description.pairs.as_ref().map(|pairs| match (&pairs.masks, pairs.images) {
        (Some(codes), _) => PixelTarget::Masks { codes: codes.clone().into(), weights: Vec::new() },
        (_, Some(images)) => PixelTarget::Images { scale: images.scale, coding: pipeline.clone() },
        _ => PixelTarget::None,
    });
    let encoding = Encoding::new(target)
        .images(pipeline)
        .text(Arc::new(Words { has_target: description.target.is_some() }))
        .features(Features::fit(data.train())?.map(Arc::new));
    Ok(pixels.into_iter().fold(encoding, Encoding::pixels))
}

/// Reads a part's first batches, past any bad samples.
pub fn read_batches(part: &Part, encoding: &Encoding) -> Result<()> {
    let options = LoaderOptions::new(4).threads(0).on_bad_sample(OnBadSample::Skip);
    let mut loader = Loader::new(part.reader(encoding)?, options)?;
    (0..MAX_BATCHES).try_for_each(|_| loader.next_batch().map(drop))
}

/// Stands for a tokenizer, and parses cells as the language tasks do.
struct Words {
    has_target: bool,
}

impl TextEncoder for Words {
    fn encode(&self, cells: TextCells<'_, '_>) -> Result<Vec<Tokens>, CellFault> {
        for cell in 0..cells.inputs + usize::from(self.has_target) {
            drop(cells.items(cell));
            if let Ok(text) = cells.text(cell) {
                assert!(split_words(&text).into_iter().all(|word| text.get(word).is_some()));
                drop(printed_as_json(&text));
            }
        }
        Ok(Vec::new())
    }

    fn collate(&self, samples: &[Vec<Tokens>]) -> NamedTensors {
        vec![("ids".into(), Tensor::vector(vec![0i64; samples.len()]))]
    }

    fn reads_target(&self) -> bool {
        self.has_target
    }
}
