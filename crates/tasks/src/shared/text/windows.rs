//! Texts of any length. A batch carries all their tokens, and the model reads those in windows.

use onnxfit_data::fields::{CellFault, Tokens};
use onnxfit_data::{Batch, IGNORED, NamedTensors, TARGET};
use onnxfit_tensor::Tensor;

use super::TOKEN_PREFIX;
use super::tokenizer::Tokenizer;
use crate::shared::scores::{self, TARGETS};
use crate::{Error, Network, Result, Targets};

/// The most bytes of one sample's text. A batch takes 16 bytes for each token of its longest, for each sample.
pub(crate) const MAX_BYTES: usize = 4 << 20;
/// The bytes of each text, and then some that UTF-8 never has.
const SOURCE: &str = "target/source";
const PADDING: u8 = 0xff;
/// Each token's id, its label, and the ends of its characters.
const FIELDS: usize = 4;

fn name() -> String {
    format!("{TOKEN_PREFIX}tokens")
}

pub(crate) fn check_size(cell: usize, bytes: usize) -> Result<(), CellFault> {
    let cause = || format!("its {bytes} bytes are over the limit of {MAX_BYTES} for one text; cut it into several");
    if bytes > MAX_BYTES { Err(CellFault { cell, cause: cause() }) } else { Ok(()) }
}

/// Each sample has one text, with a label for each token.
pub(crate) fn collate(samples: &[Vec<Tokens>]) -> NamedTensors {
    let texts = Vec::from_iter(samples.iter().flatten());
    let length = texts.iter().map(|text| text.ids.len()).max().unwrap_or(0).max(1);
    let tokens = Tensor::from_fn([texts.len(), length, FIELDS], |index| {
        let (text, at) = (texts[index / (length * FIELDS)], index / FIELDS % length);
        let span = text.source.as_ref().and_then(|(_, spans)| spans.get(at).cloned()).unwrap_or_default();
        let fields = |&id: &u32| [id as i32, text.labels[at] as i32, span.start as i32, span.end as i32];
        text.ids.get(at).map_or(-1, |id| fields(id)[index % FIELDS])
    });
    let sources =
        Vec::from_iter(texts.iter().map(|text| text.source.as_ref().map_or("", |(source, _)| source).as_bytes()));
    let width = sources.iter().map(|source| source.len()).max().unwrap_or(0).max(1);
    let sources = Tensor::from_fn([texts.len(), width], |at| *sources[at / width].get(at % width).unwrap_or(&PADDING));
    vec![(name(), tokens), (SOURCE.into(), sources)]
}

/// Undoes [`collate`].
pub(crate) fn texts(batch: &Batch) -> Result<Vec<Tokens>> {
    let (tokens, sources) =
        batch.get(&name()).zip(batch.get(SOURCE)).ok_or_else(|| Error::internal("a batch has no tokens"))?;
    let text = |(tokens, source): (&[i32], &[u8])| {
        let tokens = || tokens.chunks(FIELDS).take_while(|token| token[0] >= 0);
        let source = String::from_utf8_lossy(source.split(|&byte| byte == PADDING).next().unwrap_or_default());
        Tokens {
            ids: tokens().map(|token| token[0] as u32).collect(),
            labels: tokens().map(|token| token[1].into()).collect(),
            source: Some((source.into(), tokens().map(|token| token[2] as usize..token[3] as usize).collect())),
            ..Tokens::default()
        }
    };
    let rows = tokens.values::<i32>()?.chunks(tokens.shape()[1] * FIELDS);
    Ok(rows.zip(sources.bytes().chunks(sources.shape()[1])).map(text).collect())
}

/// Sorts windows by their length into passes of about `budget` tokens at most. Gives each with its windows' numbers.
pub(crate) fn passes(
    network: &Network,
    tokenizer: &Tokenizer,
    windows: &[Tokens],
    budget: usize,
) -> Result<Vec<(Vec<usize>, Batch)>> {
    let mut order = Vec::from_iter(0..windows.len());
    order.sort_by_key(|&window| std::cmp::Reverse(windows[window].ids.len()));
    let (mut rest, mut passes) = (&order[..], Vec::new());
    while let Some(&longest) = rest.first() {
        let length = tokenizer.padded_length(windows[longest].ids.len());
        let even = rest.len().div_ceil(rest.len().div_ceil((budget / length).max(1)));
        let (rows, taken);
        (rows, (taken, rest)) = network
            .fixed_batch()
            .map_or((even, rest.split_at(even)), |size| (size, rest.split_at(size.min(rest.len()))));
        let texts = Vec::from_iter(taken.iter().cycle().take(rows).map(|&window| &windows[window]));
        // Rows that only fill up a fixed batch have no labels.
        let label = |at: usize| texts[at / length].labels.get(at % length).filter(|_| at / length < taken.len());
        let labels = Tensor::from_fn([rows, length], |at| label(at).copied().unwrap_or(IGNORED));
        passes
            .push((taken.to_vec(), Batch::new(tokenizer.padded(&texts).into_iter().chain([(TARGET.into(), labels)]))?));
    }
    Ok(passes)
}

/// A pass's labels, with a term of the loss for each that is not ignored.
pub(crate) fn targets(pass: &Batch) -> Result<Targets> {
    let labels = scores::target_of(pass)?;
    let count = labels.values::<i64>()?.iter().filter(|&&label| label != IGNORED).count();
    Ok(Targets { tensors: vec![(TARGETS.into(), labels.clone())], count })
}
