//! Names the usual forms of text data that no task takes as they are, and says what would train on them.

use super::{Chooser, TextUse, plain};
use crate::{Error, Result};

const LANGUAGES: &str = "ar arabic bg bn bengali ca cs czech da danish de german el greek en english es spanish et fa \
    persian fi finnish fr french he hebrew hi hindi hr hu hungarian indonesian it italian ja japanese ko korean lt lv \
    nl dutch norwegian pl polish pt portuguese ro romanian ru russian sk sl sr sv swedish sw swahili ta tamil th thai \
    tr turkish uk ukrainian ur urdu vi vietnamese zh chinese ara deu eng fra hin ita jpn kor nld por rus spa zho";

impl Chooser<'_> {
    /// For a table whose columns no option names.
    pub(super) fn check_form(&self) -> Result<()> {
        let is_open = matches!(self.options.text_use, TextUse::IfEvident | TextUse::Decoder | TextUse::Generation);
        if !is_open || self.label_column(&[]).is_some() || self.chat().is_some() {
            return Ok(());
        }
        let is_complete = self.prompt_and_completion().is_some();
        let cause = self.preferences().or_else(|| self.translations()).filter(|_| !is_complete);
        cause.map_or(Ok(()), |cause| Err(Error::input(self.table.name(), cause)))
    }

    fn preferences(&self) -> Option<String> {
        let find = |word: &str| {
            let is_named = |index: usize| plain(&self.columns[index].name).contains(word);
            (0..self.columns.len()).find(|&index| is_named(index) && self.is_free_text(index))
        };
        let [chosen, rejected] = [find("chosen")?, find("rejected")?].map(|index| &self.columns[index].name);
        let advice = match self.prompt().map(|index| &self.columns[index].name) {
            Some(prompt) => format!(
                "on a decoder, --text {prompt} --target {chosen} learns the chosen answers, and on an encoder, --task \
                 embed --text {prompt},{chosen},{rejected} ranks them above the others"
            ),
            None => format!("on a decoder, --text {chosen} learns the chosen texts"),
        };
        Some(format!(
            "`{chosen}` and `{rejected}` are preference pairs, and there is no task for those, such as DPO or a reward \
             model; {advice}"
        ))
    }

    fn translations(&self) -> Option<String> {
        let language = |index: usize| {
            let name = self.columns[index].name.to_lowercase();
            let mut words = name.split(|c: char| !c.is_alphabetic());
            let own = words.find_map(|word| LANGUAGES.split(' ').find(|language| *language == word))?;
            self.is_free_text(index).then_some((own, &self.columns[index].name))
        };
        let mut columns = (0..self.columns.len()).filter_map(language);
        let (own, first) = columns.next()?;
        let (_, second) = columns.find(|(other, _)| *other != own)?;
        let cause = format!(
            "`{first}` and `{second}` look like translations, in no stated direction; on a decoder, --text {first} \
             --target {second} learns to translate, and on an encoder, --task embed --text {first},{second} gives both \
             the same embedding"
        );
        let has_other_use = (0..self.columns.len()).any(|index| self.may_be_label(index) || self.is_named_text(index));
        (!has_other_use && self.named_texts().is_none()).then_some(cause)
    }

    /// Each of a list's texts would become a class of its own.
    pub(super) fn check_lists_labels(&self, target: usize) -> Result<()> {
        let is_open = matches!(self.options.text_use, TextUse::IfEvident | TextUse::Decoder);
        if !is_open || !(self.lists_answers(target) || self.evidence[target].lists_texts()) {
            return Ok(());
        }
        let cause = format_args!(
            "`{}` lists texts, which are no classes; on a decoder, --task generate learns to write the first of each \
             list, and --task classify takes them for labels all the same",
            self.columns[target].name
        );
        Err(Error::input(self.table.name(), cause))
    }
}
