//! SQuAD's questions about paragraphs, as JSON Lines. Rows are numbered as the questions are, from 1.

use serde::Deserialize;

use crate::Result;
use crate::limits::MAX_EXPORT_BYTES;
use crate::source::text::peek;
use crate::source::{Blob, Spool};

#[derive(Deserialize)]
struct File {
    data: Vec<Article>,
}

#[derive(Deserialize)]
struct Article {
    paragraphs: Vec<Paragraph>,
}

#[derive(Deserialize)]
struct Paragraph {
    context: String,
    qas: Vec<Question>,
}

#[derive(Deserialize)]
struct Question {
    question: String,
    #[serde(default)]
    answers: Vec<Answer>,
    #[serde(default)]
    is_impossible: bool,
}

#[derive(Deserialize)]
struct Answer {
    text: String,
}

pub(crate) fn is_one(file: &Blob) -> bool {
    let head = peek(file, 64 << 10);
    head.trim_start().starts_with('{') && ["\"data\"", "\"paragraphs\"", "\"qas\""].iter().all(|key| head.contains(key))
}

pub(crate) fn as_lines(file: &Blob, spool: &mut Spool) -> Result<Blob> {
    if file.len() > MAX_EXPORT_BYTES {
        return Err(file.error(format_args!("it is over the limit of {MAX_EXPORT_BYTES} bytes")));
    }
    let parsed = serde_json::from_slice(&file.read(0, file.len())?);
    let File { data } = parsed.map_err(|cause| file.error(format_args!("it is not in SQuAD's form: {cause}")))?;
    let (start, mut impossible) = (spool.len(), 0);
    for Paragraph { context, qas } in data.into_iter().flat_map(|article| article.paragraphs) {
        for Question { question, answers, is_impossible } in qas {
            let answer = answers.first().map(|answer| &answer.text);
            let row = serde_json::json!({"context": context, "question": question, "answer": answer});
            impossible += usize::from(is_impossible);
            spool.append(if is_impossible { "\n".into() } else { format!("{row}\n") }.as_bytes())?;
            crate::limits::check_unpacked_bytes(spool.len() - start, file.len()).map_err(|cause| file.error(cause))?;
        }
    }
    if impossible > 0 {
        tracing::warn!("{}: left out the questions that their paragraph does not answer ({impossible})", file.name());
    }
    spool.since(start, file.name())
}
