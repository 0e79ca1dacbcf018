//! Chooses the columns of the language tasks: pairs of texts, words with their tags, and prompts with completions.

use super::{Chooser, TARGET_NAMES, TEXT_NAMES, plain};
use crate::dataset::describe::some_of;
use crate::dataset::{ColumnKind, Consumer, Input, TargetKind};
use crate::format::{Value, conll};
use crate::{Error, Result};

/// What a table's texts are read for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextUse {
    /// Whatever the columns show.
    IfEvident,
    /// The model generates text, so that is learnt unless the texts have labels.
    Decoder,
    /// One label or number for each text or pair.
    Labels,
    /// A tag for each word.
    Tags,
    /// Embeddings.
    Embeddings,
    /// Generating text.
    Generation,
}

const HALVES: [[&str; 2]; 12] = [
    ["sentence1", "sentence2"],
    ["sentencea", "sentenceb"],
    ["sent1", "sent2"],
    ["text1", "text2"],
    ["texta", "textb"],
    ["text", "textpair"],
    ["question1", "question2"],
    ["premise", "hypothesis"],
    ["claim", "evidence"],
    ["question", "sentence"],
    ["#1string", "#2string"],
    ["sent0", "sent1"],
];
const QUERIES: [&str; 3] = ["anchor", "query", "question"];
const DOCUMENTS: [&str; 9] =
    ["positive", "pos", "positives", "passage", "document", "doc", "context", "paragraph", "text"];
const POSITIVES: [&str; 3] = ["positive", "pos", "positives"];
const SCORES: [&str; 9] = [
    "score",
    "goldlabel",
    "similarity",
    "similarityscore",
    "relatednessscore",
    "relevance",
    "isduplicate",
    "relevant",
    "isrelevant",
];
const PROMPTS: [&str; 12] = [
    "prompt",
    "instruction",
    "question",
    "problem",
    "query",
    "input",
    "inputs",
    "source",
    "article",
    "document",
    "dialogue",
    "text",
];
const PROMPT_PARTS: [&str; 4] = ["system", "systemprompt", "input", "context"];
const COMPLETIONS: [&str; 9] =
    ["completion", "response", "output", "answer", "solution", "target", "targets", "summary", "highlights"];
/// Columns that may list several right answers.
const ANSWER_LISTS: [&str; 4] = ["answers.text", "answers", "answer", "references"];
const CHATS: [&str; 5] = ["messages", "conversations", "conversation", "chat", "dialogue"];
/// Columns that come with a corpus, and are no labels.
const PROVENANCE: [&str; 15] = [
    "source",
    "meta",
    "url",
    "lang",
    "language",
    "split",
    "license",
    "dump",
    "timestamp",
    "date",
    "title",
    "filepath",
    "languagescore",
    "tokencount",
    "length",
];
const WORDS: [&str; 4] = ["tokens", "words", "sentence", "text"];
const TAGS: [&str; 8] = ["nertags", "ner", "tags", "labels", "entitytags", "label", "upos", "postags"];
/// Words and tags are compared in so many rows.
const COMPARED_ROWS: usize = 64;
/// Tags with no usual name are looked for in so many of the last columns, since each look parses whole rows.
const COMPARED_COLUMNS: usize = 64;
/// So many single words are categories, and no documents.
const FEW: usize = 20;

pub(super) fn names_answer(name: &str) -> bool {
    COMPLETIONS[..5].contains(&&*plain(name))
}

pub(super) struct Layout {
    pub inputs: Vec<usize>,
    pub targets: Vec<usize>,
    /// What the target is, if it is neither classes nor numbers.
    pub kind: Option<TargetKind>,
}

impl Layout {
    pub fn input(&self, chooser: &Chooser) -> Input {
        let mut columns = Vec::from_iter(self.inputs.iter().map(|&index| chooser.columns[index].name.clone()));
        if columns.len() == 1 { Input::Text { column: columns.remove(0) } } else { Input::Texts { columns } }
    }

    /// The columns that list texts where one is read.
    pub fn text_lists(&self, chooser: &Chooser) -> Vec<String> {
        let is_list = |index: &&usize| chooser.evidence[**index].has_names;
        let lists = match self.kind {
            Some(TargetKind::Texts) if chooser.options.labelled => {
                Vec::from_iter(self.targets.iter().filter(|index| is_list(index) || chooser.lists_answers(**index)))
            }
            None if self.targets.is_empty() => self.inputs.iter().filter(is_list).collect(),
            _ => Vec::new(),
        };
        lists.into_iter().map(|&index| chooser.columns[index].name.clone()).collect()
    }
}

impl Chooser<'_> {
    /// The columns of a language task, unless the table is for another or holds one text and its label.
    pub(super) fn language(&self, given: &[usize]) -> Result<Option<Layout>> {
        let options = self.options;
        let has_images = self.evidence.iter().any(|seen| seen.kind() == ColumnKind::Image);
        let is_other =
            options.text.is_none() && (options.consumer == Consumer::Row || !options.columns.is_empty() || has_images);
        if options.is_before_third_edition || !self.form.has_names() || is_other {
            return Ok(None);
        }
        let named = options.target.as_ref().map(|_| self.targets(given)).transpose()?;
        let target = named.as_ref().and_then(|targets| targets.first().copied().filter(|_| targets.len() == 1));
        let may_be_tags = self.chat().is_none() && (named.is_none() || target.is_some() || !options.labelled);
        let entities = || self.entities(given, target).filter(|_| options.labelled);
        let tags = || self.tags(given, target).or_else(entities).filter(|_| may_be_tags);
        if options.labelled && given.is_empty() && named.is_none() {
            self.check_form()?;
        }
        if matches!(options.text_use, TextUse::IfEvident | TextUse::Tags) && options.labelled {
            self.check_rows_are_sentences(target)?;
        }
        let found = match options.text_use {
            TextUse::Generation => return self.generation(given, target).map(Some).ok_or_else(|| self.no_text()),
            TextUse::Tags => return tags().map(Some).ok_or_else(|| self.no_tags()),
            TextUse::Decoder if target.is_some_and(|target| self.evidence[target].lists_entities()) => {
                self.generation(given, target)
            }
            TextUse::Decoder if !self.has_labels(given, named.as_deref())? => {
                tags().or_else(|| self.generation(given, target))
            }
            TextUse::IfEvident if self.is_for_generation() && given.is_empty() && named.is_none() => {
                self.generation(given, None)
            }
            TextUse::IfEvident | TextUse::Decoder => tags(),
            TextUse::Labels | TextUse::Embeddings => None,
        };
        if found.is_some() { Ok(found) } else { self.pair(given, named) }
    }

    fn no_text(&self) -> Error {
        let columns = some_of(self.table.columns());
        let cause = "no columns plainly hold a text, a chat, or a prompt and its completion; name them with --text and --target";
        Error::input(self.table.name(), format_args!("of {columns}, {cause}"))
    }

    fn no_tags(&self) -> Error {
        let columns = some_of(self.table.columns());
        let cause = "no two columns plainly list words and their tags, or hold a text and its entities; name them with --text and --target";
        Error::input(self.table.name(), format_args!("of {columns}, {cause}"))
    }

    fn is_text(&self, index: usize) -> bool {
        self.columns[index].kind == ColumnKind::Text && !self.evidence[index].names_images()
    }

    pub(super) fn is_free_text(&self, index: usize) -> bool {
        self.is_text(index) && (self.evidence[index].is_prose() || self.evidence[index].is_unique())
    }

    /// Whether it lists the right answers to a question, and not labels.
    pub(super) fn lists_answers(&self, index: usize) -> bool {
        let seen = &self.evidence[index];
        let is_list = (seen.has_names && !seen.lists_labels()) || seen.has_answer_records;
        self.is_named(index, &ANSWER_LISTS[..1]) || (self.is_named(index, &ANSWER_LISTS) && is_list)
    }

    /// Whether it lists texts that match a query, as BGE's `pos` does, or that do not.
    fn lists_documents(&self, index: usize) -> bool {
        let has_query = || self.first_named(&QUERIES, |index| self.is_text(index)).is_some();
        let is_named = self.is_named(index, &POSITIVES) || self.is_negative(index);
        is_named && self.evidence[index].has_names && has_query() && self.label_column(&[]).is_none()
    }

    fn is_negative(&self, index: usize) -> bool {
        let name = plain(&self.columns[index].name);
        let stem = name.trim_start_matches("hard").trim_end_matches(|c: char| c.is_ascii_digit());
        ["negative", "neg", "negatives"].contains(&stem)
    }

    /// The column with the earliest of these names.
    fn first_named(&self, names: &[&str], suits: impl Fn(usize) -> bool) -> Option<usize> {
        names.iter().find_map(|name| self.finder.find(name).ok().filter(|&index| suits(index)))
    }

    pub(super) fn label_column(&self, inputs: &[usize]) -> Option<usize> {
        let suits =
            |index| !inputs.contains(&index) && !self.is_free_text(index) && !self.split_columns().contains(&index);
        let is_filled = |index: usize| self.columns[index].kind != ColumnKind::Empty;
        self.first_named(&[&TARGET_NAMES[..3], &SCORES, &TARGET_NAMES[3..]].concat(), |index| {
            suits(index) && is_filled(index)
        })
    }

    /// Whether it holds a class or a number, and is not named as something that only comes with a text.
    pub(super) fn may_be_label(&self, index: usize) -> bool {
        let is_value = matches!(self.columns[index].kind, ColumnKind::Text | ColumnKind::Number);
        let is_aside =
            self.is_named(index, &PROVENANCE) || self.has_id_name(index) || self.split_columns().contains(&index);
        is_value && !self.is_free_text(index) && !self.is_index(index) && !is_aside
    }

    /// Whether the texts that a decoder is given come with classes or numbers.
    fn has_labels(&self, given: &[usize], named: Option<&[usize]>) -> Result<bool> {
        if let Some(targets) = named {
            let is_text = |&index: &usize| {
                self.is_free_text(index) || self.is_named(index, &COMPLETIONS[..5]) || self.lists_answers(index)
            };
            return Ok(!targets.iter().all(is_text));
        }
        // A `text` beside a `summary` may be there to be classified, as reviews are.
        let (prompt, completion) = self.prompt_and_completion().unzip();
        let is_prompted = prompt.is_some_and(|prompt| self.is_named(prompt, &PROMPTS[..8]));
        if !self.options.labelled || self.chat().is_some() || is_prompted {
            return Ok(false);
        }
        let last = self.columns.len() - 1;
        let ends_in_label = last > 0 && !given.contains(&last) && self.may_be_label(last);
        let label = self.label_column(given).or(ends_in_label.then_some(last));
        let Some(label) = label.filter(|&label| Some(label) != completion) else { return Ok(false) };
        let is_bare = (0..=last).filter(|&index| !self.is_index(index)).count() <= 2;
        if is_bare || self.is_named(label, &TARGET_NAMES) || self.named_texts().is_some() {
            return Ok(true);
        }
        let name = &self.columns[label].name;
        let advice = format!("--task generate learns the texts, and --target {name} learns that");
        Err(Error::input(
            self.table.name(),
            format_args!("`{name}` may be a label, or only come with the texts; {advice}"),
        ))
    }

    /// Whether the names suit no other task.
    fn is_for_generation(&self) -> bool {
        let is_instructed = |(prompt, answer)| self.is_named(prompt, &PROMPTS[..2]) && self.is_free_text(answer);
        self.label_column(&[]).is_none()
            && (self.chat().is_some() || self.prompt_and_completion().is_some_and(is_instructed))
    }

    /// Words that are classified one by one would have no context.
    fn check_rows_are_sentences(&self, target: Option<usize>) -> Result<()> {
        let column = target.or(self.first_named(&TAGS, |_| true)).unwrap_or(self.columns.len().saturating_sub(1));
        if self.columns.len() < 2 || !self.is_text(column) {
            return Ok(());
        }
        let block = self.table.read(0, &[column])?;
        let tag = |row| Some(block.row(row).ok()?[0].label().ok()?.into_owned());
        let tags = Vec::from_iter((0..self.table.blocks()[0].rows).filter_map(tag));
        let is_tag = |tag: &String| tag == "O" || (conll::entity_type(tag).is_some() && !tag.contains(' '));
        let has = |start: &str| tags.iter().any(|tag| tag.starts_with(start));
        if !(has("B-") && has("O") && tags.iter().all(is_tag) && self.evidence.iter().all(|seen| !seen.is_prose())) {
            return Ok(());
        }
        let cause = "each row holds one word and its tag; to tag words in their sentences, give a row for each sentence, \
                     or a CoNLL file. --task classify takes each word alone";
        Err(Error::input(self.table.name(), cause))
    }

    /// The column of messages.
    pub(super) fn chat(&self) -> Option<usize> {
        let holds_lists =
            |index| self.rows_of([index]).iter().any(|[cell]| cell.as_ref().is_some_and(|own| own.is_chat));
        self.first_named(&CHATS, holds_lists)
    }

    pub(super) fn prompt(&self) -> Option<usize> {
        self.first_named(&PROMPTS, |index| self.is_text(index) && !self.is_provenance(index))
    }

    pub(super) fn prompt_and_completion(&self) -> Option<(usize, usize)> {
        let is_answer = |index: usize| {
            let is_value = matches!(self.columns[index].kind, ColumnKind::Text | ColumnKind::Number);
            if self.is_named(index, &COMPLETIONS[..5]) { is_value } else { self.is_free_text(index) }
        };
        let listed = || self.first_named(&ANSWER_LISTS, |index| self.lists_answers(index));
        Some((self.prompt()?, self.first_named(&COMPLETIONS, is_answer).or_else(listed)?))
    }

    fn is_provenance(&self, index: usize) -> bool {
        self.is_named(index, &PROVENANCE) && !self.evidence[index].is_prose()
    }

    fn generation(&self, given: &[usize], target: Option<usize>) -> Option<Layout> {
        let layout = |inputs, target: Option<usize>| {
            Some(Layout { inputs, targets: Vec::from_iter(target), kind: target.map(|_| TargetKind::Texts) })
        };
        let (chat, pair, labelled) = (self.chat(), self.prompt_and_completion(), self.options.labelled);
        match given {
            [] => {}
            [prompt @ .., last] if !prompt.is_empty() && target.is_none() && labelled => {
                return layout(prompt.to_vec(), Some(*last));
            }
            &[only] => return layout(vec![only], target.or(pair.filter(|pair| pair.0 == only).map(|pair| pair.1))),
            _ => return layout(given.to_vec(), target),
        }
        if let Some(chat) = chat.filter(|_| target.is_none()) {
            return layout(vec![chat], None);
        }
        let completion = target.or(pair.map(|pair| pair.1));
        let is_free = |index| Some(index) != completion && self.is_text(index) && !self.is_provenance(index);
        if let Some(prompt) = self.first_named(&PROMPTS, is_free).filter(|_| completion.is_some() || !labelled) {
            let is_part = |&index: &usize| index == prompt || (is_free(index) && self.is_named(index, &PROMPT_PARTS));
            return layout((0..self.columns.len()).filter(is_part).collect(), completion);
        }
        let texts = Vec::from_iter((0..self.columns.len()).filter(|&index| is_free(index)));
        let prose = Vec::from_iter(texts.iter().copied().filter(|&index| self.evidence[index].is_prose()));
        let only = match (&texts[..], &prose[..]) {
            (&[only], _) | (_, &[only]) => Some(only),
            _ => None,
        };
        layout(vec![self.first_named(&TEXT_NAMES, is_free).or(only)?], target)
    }

    /// What the cells of these columns list, in the first rows.
    fn rows_of<const N: usize>(&self, columns: [usize; N]) -> Vec<[Option<Listed>; N]> {
        let Ok(block) = self.table.read(0, &columns) else { return Vec::new() };
        let rows = (0..self.table.blocks()[0].rows.min(COMPARED_ROWS)).filter_map(|row| block.row(row).ok());
        rows.map(|cells| std::array::from_fn(|at| Listed::of(&cells[at]))).collect()
    }

    /// Whether nearly every row has as many tags as words, and some have several.
    fn are_aligned(&self, words: usize, tags: usize) -> bool {
        let rows = self.rows_of([words, tags]);
        let counts = Vec::from_iter(rows.iter().filter_map(|[words, tags]| words.as_ref().zip(tags.as_ref())));
        let aligned = counts.iter().filter(|(words, tags)| words.items == tags.items && words.items > 0).count();
        // Two sentences may be of one length, but tags recur.
        let recur = counts.iter().any(|(words, tags)| tags.distinct < words.distinct);
        recur && 10 * aligned > 8 * rows.len()
    }

    fn tags(&self, given: &[usize], target: Option<usize>) -> Option<Layout> {
        let is_asked = self.options.text_use == TextUse::Tags || self.form == crate::Form::Conll;
        let lists_words = |index: usize| self.evidence[index].has_names || self.is_text(index);
        let words = match given {
            [] => {
                let lists_texts = |index: usize| self.lists_answers(index) || self.lists_documents(index);
                let free = || (0..self.columns.len()).filter(|&index| Some(index) != target && !lists_texts(index));
                let named = self.first_named(&WORDS, |index| lists_words(index) && Some(index) != target);
                let listed = named.or(free().find(|&index| self.evidence[index].has_names));
                listed.or(free().find(|&index| is_asked && lists_words(index)))?
            }
            &[only] => only,
            _ => return None,
        };
        let layout =
            |tags| Some(Layout { inputs: vec![words], targets: Vec::from_iter(tags), kind: Some(TargetKind::Tags) });
        if !self.options.labelled {
            return if is_asked || self.evidence[words].has_names {
                layout(self.first_named(&TAGS, |_| true))
            } else {
                None
            };
        }
        let may_list = |index: usize| {
            let is_other = self.evidence[index].lists_entities() || self.lists_answers(index);
            index != words && self.columns[index].kind != ColumnKind::Number && !is_other
        };
        let suits = |index: usize| may_list(index) && self.are_aligned(words, index);
        let found = match target {
            Some(target) if self.evidence[target].lists_entities() => None,
            Some(target) => Some(target).filter(|&target| is_asked || suits(target)),
            // A sentence's own label comes before its parts of speech.
            None if !is_asked && self.label_column(&[words]).is_some_and(|label| !suits(label)) => None,
            None => self
                .first_named(&TAGS, suits)
                .or_else(|| self.first_named(&TAGS, |index| is_asked && may_list(index)))
                .or_else(|| {
                    let mut last =
                        (0..self.columns.len()).rev().filter(|&index| may_list(index)).take(COMPARED_COLUMNS);
                    last.find(|&index| (is_asked || self.evidence[words].has_names) && suits(index))
                }),
        };
        layout(Some(found?))
    }

    /// A text, and its entities as spans of characters.
    fn entities(&self, given: &[usize], target: Option<usize>) -> Option<Layout> {
        let all = || 0..self.columns.len();
        let is_wanted = |&index: &usize| self.evidence[index].lists_entities() && target.is_none_or(|own| own == index);
        let entities = all().find(is_wanted)?;
        let prose = Vec::from_iter(all().filter(|&index| self.evidence[index].is_prose()));
        let text = match (given, self.first_named(&TEXT_NAMES, |index| self.is_text(index)), &prose[..]) {
            (&[text], ..) | ([], Some(text), _) | ([], _, &[text]) if self.is_text(text) => text,
            _ => return None,
        };
        // A sentence's own label comes before its entities.
        let is_asked = target.is_some() || self.options.text_use == TextUse::Tags;
        if !is_asked && self.label_column(&[text, entities]).is_some() {
            return None;
        }
        Some(Layout { inputs: vec![text], targets: vec![entities], kind: Some(TargetKind::Tags) })
    }

    /// A query, its document and any that it does not match; or else two texts of one kind. Says which.
    pub(super) fn named_texts(&self) -> Option<(Vec<usize>, bool)> {
        let find = |name: &str| self.finder.find(name).ok().filter(|&index| self.is_text(index));
        let has_sentences = |pair: &[usize]| {
            pair.iter().any(|&index| self.is_free_text(index)) || self.options.consumer != Consumer::Unknown
        };
        let halves = HALVES.iter().find_map(|[first, second]| Some([find(first)?, find(second)?]));
        let is_keyword = |index: usize, most| self.options.labelled && self.evidence[index].repeats_words(most);
        let is_document = |index| (self.is_text(index) && !is_keyword(index, FEW)) || self.lists_documents(index);
        let retrieval = || {
            let has_label = self.label_column(&[]).is_some() || self.options.text_use == TextUse::Embeddings;
            let answer = || {
                self.first_named(&COMPLETIONS[..4], |index| {
                    self.is_free_text(index) || (has_label && self.is_text(index))
                })
            };
            Some([
                self.first_named(&QUERIES, |index| self.is_text(index) && !is_keyword(index, 1))?,
                self.first_named(&DOCUMENTS, is_document).or_else(answer)?,
            ])
        };
        let pair = halves.or_else(retrieval).filter(|pair| has_sentences(pair))?;
        let is_negative = |&index: &usize| {
            let is_full_list = self.lists_documents(index) && !self.evidence[index].has_gaps;
            self.is_negative(index) && (self.is_text(index) || is_full_list)
        };
        Some((pair.into_iter().chain((0..self.columns.len()).filter(is_negative)).collect(), halves.is_none()))
    }

    /// With no target, each row is taken for a query and what it should find.
    fn check_all_match(&self, inputs: &[usize]) -> Result<()> {
        let is_spare = |&index: &usize| self.form != crate::Form::Squad && self.may_be_label(index);
        let spare = self.others(inputs).into_iter().rfind(is_spare);
        let Some(name) = spare.map(|index| &self.columns[index].name) else { return Ok(()) };
        let texts = Vec::from_iter(inputs.iter().map(|&index| &*self.columns[index].name)).join(",");
        let advice = format!("--target {name} learns it, and --task embed --text {texts} takes each row for a match");
        Err(Error::input(self.table.name(), format_args!("`{name}` may label the pairs; {advice}")))
    }

    fn pair(&self, given: &[usize], named: Option<Vec<usize>>) -> Result<Option<Layout>> {
        let embeds = self.options.text_use == TextUse::Embeddings;
        let unnamed = || {
            let is_input = |index: &usize| {
                self.evidence[*index].is_prose() && !named.iter().flatten().any(|target| target == index)
            };
            Some((Vec::from_iter((0..self.columns.len()).filter(is_input)), false))
                .filter(|(texts, _)| embeds && texts.len() > 1)
        };
        let found = match given {
            [] => self.named_texts().or_else(unnamed),
            [_] => None,
            _ => self.named_texts().filter(|(texts, _)| texts == given).or(Some((given.to_vec(), false))),
        };
        let has_query = self.first_named(&QUERIES, |index| self.is_text(index)).is_some();
        let lists_texts = self.first_named(&POSITIVES, |index| has_query && self.evidence[index].has_names);
        if let Some(lists) = lists_texts.filter(|_| found.is_none() && named.is_none() && self.options.labelled) {
            let cause = "lists several texts in a row; give a row for each query and one of them";
            return Err(Error::input(self.table.name(), format_args!("`{}` {cause}", self.columns[lists].name)));
        }
        let is_apart = |(inputs, _): &(Vec<usize>, bool)| !named.iter().flatten().any(|target| inputs.contains(target));
        let Some((inputs, is_retrieval)) = found.filter(is_apart) else { return Ok(None) };
        let needs_name = (is_retrieval || inputs.len() > 2) && self.options.text_use != TextUse::Labels;
        let targets = match (named, self.label_column(&inputs)) {
            (Some(targets), _) => targets,
            (None, Some(label)) => vec![label],
            _ if needs_name && (!self.options.labelled || (embeds && !given.is_empty())) => Vec::new(),
            _ if needs_name => self.check_all_match(&inputs).map(|()| Vec::new())?,
            _ => {
                let is_other = |&index: &usize| self.is_free_text(index) || self.is_provenance(index);
                let others = (0..self.columns.len()).filter(is_other);
                self.targets(&Vec::from_iter(inputs.iter().copied().chain(others)))?
            }
        };
        Ok(Some(Layout { inputs, targets, kind: None }))
    }
}

/// What one cell lists.
struct Listed {
    items: usize,
    distinct: usize,
    is_chat: bool,
}

impl Listed {
    fn of(cell: &Value<'_>) -> Option<Self> {
        let items = cell.items().ok()?;
        let is_chat = matches!(cell, Value::Text(text) if text.trim_start().starts_with('[') && text.contains('{'));
        Some(Self {
            items: items.len(),
            distinct: std::collections::HashSet::<&String>::from_iter(&items).len(),
            is_chat,
        })
    }
}
