//! `report.html`: one file, with no scripts and nothing to fetch.

mod chart;
mod classes;
mod details;
mod page;
mod precision_recall;
mod residuals;

use std::fmt;

use onnxfit_data::redact;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toml::Table;

use crate::hooks::LOG_PRIORITY;
use crate::store::{REPORT_FILE, replace};
use crate::{Context, Error, Evaluation, Hook, Learner, LossReport, Metrics, Result, Score, Settings, StopReason};
use chart::Curve;
use page::Page;

/// Seconds between two versions of the file.
const INTERVAL: f64 = 5.0;

/// Keeps `report.html` current: curves, where the time went, the best model's mistakes, and the settings.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Report {
    #[serde(skip)]
    history: History,
    #[serde(skip)]
    settings: Table,
    #[serde(skip)]
    written_at: f64,
}

/// All that the page shows of the past. Its size does not grow with the length of the run.
#[derive(Debug, Default, Serialize, Deserialize)]
struct History {
    loss: Curve,
    lr: Curve,
    /// One for each metric of each validation set.
    scores: Vec<ScoreCurve>,
    best: Option<BestModel>,
}

#[derive(Debug, Serialize, Deserialize)]
struct ScoreCurve {
    dataset: String,
    metric: String,
    curve: Curve,
}

#[derive(Debug, Serialize, Deserialize)]
struct BestModel {
    step: u64,
    dataset: String,
    metrics: Metrics,
    /// Its confusion matrix and worst predictions, cut down to what is shown.
    mistakes: details::Mistakes,
    objects: precision_recall::Findings,
    #[serde(default)]
    by_class: classes::ByClass,
    #[serde(default)]
    calibration: classes::Calibration,
    #[serde(default)]
    residuals: residuals::Residuals,
}

impl BestModel {
    fn new<Stats>(step: u64, Score { dataset, metrics, details, .. }: &Score<Stats>) -> Self {
        Self {
            step,
            dataset: dataset.clone(),
            metrics: metrics.clone(),
            mistakes: details::Mistakes::of(details),
            objects: precision_recall::Findings::of(details),
            by_class: classes::ByClass::of(&details.by_class, !details.legend.is_empty()),
            calibration: classes::Calibration(details.calibration.clone()),
            residuals: residuals::Residuals(details.residuals.clone()),
        }
    }
}

/// Shows text as text, in an element or a quoted attribute, and with no URL's credentials.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        redact(self.0).chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(character)),
            _ => fmt::Write::write_char(f, character),
        })
    }
}

impl Report {
    /// `ending` says how the run ended, if it has.
    fn write<L>(&mut self, run: &Context<'_, L>, ending: Option<&str>) -> Result<()> {
        self.written_at = run.progress().timing.total();
        let Some(folder) = run.folder() else { return Ok(()) };
        let title = folder.file_name().unwrap_or(folder.as_os_str()).to_string_lossy();
        let (history, settings) = (&self.history, &self.settings);
        let page =
            Page { title: &title, ending, progress: run.progress(), baselines: run.baselines, history, settings };
        replace(&folder.join(REPORT_FILE), &page.to_string())
    }

    fn write_if_due<L>(&mut self, run: &Context<'_, L>) -> Result<()> {
        if run.progress().timing.total() - self.written_at >= INTERVAL { self.write(run, None) } else { Ok(()) }
    }
}

impl<L: Learner> Hook<L> for Report {
    fn name(&self) -> &str {
        "report"
    }

    fn priority(&self) -> i32 {
        LOG_PRIORITY
    }

    fn before_run(&mut self, run: &mut Context<'_, L>) -> Result<()> {
        self.settings = run.folder().map(Settings::stored).transpose()?.flatten().unwrap_or_default();
        self.write(run, None)
    }

    fn after_step(&mut self, run: &mut Context<'_, L>, _: &L::Stats, _: usize) -> Result<()> {
        self.write_if_due(run)
    }

    fn on_loss(&mut self, _: &mut Context<'_, L>, report: &LossReport) -> Result<()> {
        self.history.loss.push(report.step, report.loss);
        self.history.lr.push(report.step, report.lr);
        Ok(())
    }

    fn on_evaluation(&mut self, run: &mut Context<'_, L>, evaluation: &Evaluation<L::Stats>) -> Result<()> {
        let curves = &mut self.history.scores;
        for score in &evaluation.scores {
            for (metric, value) in score.metrics.measured() {
                let known = curves.iter().position(|own| own.dataset == score.dataset && own.metric == metric);
                let index = known.unwrap_or_else(|| {
                    curves.push(ScoreCurve {
                        dataset: score.dataset.clone(),
                        metric: metric.into(),
                        curve: Curve::default(),
                    });
                    curves.len() - 1
                });
                curves[index].curve.push(evaluation.step, value);
            }
        }
        if let Some(score) = evaluation.scores.first().filter(|_| evaluation.is_best && !run.is_start_best) {
            self.history.best = Some(BestModel::new(evaluation.step, score));
        }
        self.write_if_due(run)
    }

    fn on_starting_scores(&mut self, run: &mut Context<'_, L>, scores: &[Score<L::Stats>]) -> Result<()> {
        if run.is_start_best {
            self.history.best = scores.first().map(|score| BestModel::new(0, score));
        }
        Ok(())
    }

    fn after_run(&mut self, run: &mut Context<'_, L>, reason: &StopReason) -> Result<()> {
        self.write(run, Some(&reason.to_string()))
    }

    fn on_error(&mut self, run: &mut Context<'_, L>, error: &Error) -> Result<()> {
        self.write(run, Some(&format!("failed: {error}")))
    }

    fn state(&mut self) -> Result<Value> {
        Ok(serde_json::to_value(&self.history)?)
    }

    fn load_state(&mut self, mut state: Value) -> Result<()> {
        // Release 0.1.0 kept a URL's password in the names of samples.
        fn mask(value: &mut Value) {
            match value {
                Value::String(text) => *text = redact(text).into_owned(),
                Value::Array(items) => items.iter_mut().for_each(mask),
                Value::Object(fields) => fields.values_mut().for_each(mask),
                _ => {}
            }
        }
        mask(&mut state);
        self.history = serde_json::from_value(state)?;
        Ok(())
    }
}
