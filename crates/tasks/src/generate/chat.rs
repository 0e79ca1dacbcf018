//! Messages, and the model's own template for them, rendered as transformers does.

use std::io::{self, Write};
use std::ops::Range;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use onnxfit_data::fields::printed_as_json;
use serde_json::{Value, json};

use crate::shared::facts::generation::GenerationSettings;
use crate::shared::text::windows::MAX_BYTES;

const NAME: &str = "chat";
/// Each answer is found by rendering the chat once more.
const MAX_MESSAGES: usize = 1024;
/// Ends a template that would never end.
const MAX_INSTRUCTIONS: u64 = 20_000_000;
/// A character that no text has, in the place of an answer.
const STAND_IN: &str = "\u{f8ff}";
/// A run may not depend on its date. This is the one that Llama's templates fall back on.
const DATE: [(&str, &str); 5] = [("%d", "26"), ("%m", "07"), ("%b", "Jul"), ("%B", "July"), ("%Y", "2024")];

pub(super) fn message(role: &str, content: &str) -> Value {
    let role = role.to_lowercase();
    let role = match &*role {
        "human" => "user",
        "gpt" | "bot" | "model" => "assistant",
        other => other,
    };
    json!({"role": role, "content": content})
}

pub(super) fn is_answer(message: &Value) -> bool {
    message["role"] == "assistant"
}

/// The messages in a cell, if it lists any: with `role` and `content`, or with ShareGPT's `from` and `value`.
pub(super) fn messages(text: &str) -> Result<Option<Vec<Value>>, String> {
    let first = text.trim_start().strip_prefix('[').and_then(|rest| rest.trim_start().strip_prefix('{'));
    let first_key = first.and_then(|rest| rest.trim_start().strip_prefix(['"', '\'']));
    let keys = ["role", "content", "from", "value"];
    let parse = |text: &str| serde_json::from_str::<Vec<Value>>(text);
    let as_printed = || parse(&printed_as_json(text)?).ok();
    let parsed = first_key.map(|_| parse(text).or_else(|cause| as_printed().ok_or(cause)));
    let listed = match parsed {
        Some(Ok(listed)) if listed[0]["role"].is_string() || listed[0]["from"].is_string() => listed,
        Some(Err(cause)) if keys.iter().any(|key| first_key.is_some_and(|own| own.starts_with(key))) => {
            return Err(format!("its messages are not JSON: {cause}"));
        }
        _ => return Ok(None),
    };
    let read = |(number, mut own): (usize, Value)| {
        let role =
            own["role"].as_str().or(own["from"].as_str()).ok_or(format!("message {} has no `role`", number + 1))?;
        let content = match own.get("content").or(own.get("value")) {
            Some(Value::String(text)) => Some(text.clone()),
            Some(Value::Array(parts)) => parts.iter().map(|part| part["text"].as_str()).collect(),
            None | Some(Value::Null) if !own["tool_calls"].is_null() => Some(String::new()),
            _ => None,
        };
        let plain = message(role, &content.ok_or(format!("message {} has no text as its `content`", number + 1))?);
        ["role", "content"].into_iter().for_each(|key| own[key] = plain[key].clone());
        Ok(own)
    };
    listed.into_iter().enumerate().map(read).collect::<Result<_, _>>().map(Some)
}

/// What a template has written. Few instructions can write a lot, so it is stopped at the limit of a text.
#[derive(Default)]
struct Rendered(Vec<u8>);

impl Write for Rendered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend_from_slice(bytes);
        if self.0.len() > MAX_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(bytes.len()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct Template {
    environment: Environment<'static>,
    tokens: [String; 2],
}

impl Template {
    pub fn new(source: &str, settings: &GenerationSettings) -> Result<Self, minijinja::Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        let raise = |cause: String| Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, cause));
        environment.add_function("raise_exception", raise);
        environment.add_function("strftime_now", |form: String| {
            DATE.iter().fold(form, |form, (code, part)| form.replace(code, part))
        });
        // These tags are transformers' own, and only mark the answers.
        let tags = [("endgeneration", "endif"), ("generation", "if true")];
        let spellings = tags
            .iter()
            .flat_map(|(old, new)| ["%}", "-%}"].map(|end| (format!(" {old} {end}"), format!(" {new} {end}"))));
        environment.add_template_owned(
            NAME,
            spellings.fold(source.to_owned(), |source, (old, new)| source.replace(&old, &new)),
        )?;
        Ok(Self {
            environment,
            tokens: [&settings.bos_token, &settings.eos_token].map(|token| token.clone().unwrap_or_default()),
        })
    }

    /// With `awaits_answer`, the text ends where the model's next message starts.
    pub fn render(&self, messages: &[Value], awaits_answer: bool) -> Result<String, String> {
        if messages.len() > MAX_MESSAGES {
            return Err(format!("its {} messages are over the limit of {MAX_MESSAGES}", messages.len()));
        }
        let [bos, eos] = &self.tokens;
        let context = json!({"messages": messages, "add_generation_prompt": awaits_answer, "bos_token": bos, "eos_token": eos, "tools": null});
        let (template, mut text) = (self.environment.get_template(NAME), Rendered::default());
        match template.and_then(|template| template.render_captured_to(Serde(&context), &mut text).map(drop)) {
            Ok(()) => Ok(String::from_utf8_lossy(&text.0).into_owned()),
            Err(_) if text.0.len() > MAX_BYTES => {
                Err(format!("the model's chat template makes it longer than the limit of {MAX_BYTES} bytes"))
            }
            Err(cause) => Err(format!("the model's chat template fails on it: {cause}")),
        }
    }

    /// The text, and the bytes of each answer from message `first` on: those that change when that answer is swapped.
    pub fn with_answers(&self, messages: &[Value], first: usize) -> Result<(String, Vec<Range<usize>>), String> {
        let (text, mut answers) = (self.render(messages, false)?, Vec::new());
        for number in (first..messages.len()).filter(|&number| is_answer(&messages[number])) {
            let mut swapped = messages.to_vec();
            swapped[number] = message("assistant", STAND_IN);
            let other = self.render(&swapped, false)?;
            let start = text.bytes().zip(other.bytes()).take_while(|(own, other)| own == other).count();
            let after =
                text.bytes().skip(start).rev().zip(other.bytes().rev()).take_while(|(own, other)| own == other).count();
            // What the template puts between the prompt and the answer is the model's to write too.
            let prompt = self.render(&messages[..number], true).ok().filter(|own| number > 0 && text.starts_with(own));
            answers.push(prompt.map_or(start, |prompt| prompt.len().min(start))..text.len() - after);
        }
        Ok((text, answers))
    }
}
