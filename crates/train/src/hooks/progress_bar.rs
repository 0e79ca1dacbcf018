//! Progress on standard error.

use std::fmt::Write as _;
use std::io::{IsTerminal, Write, stderr};

use serde::Deserialize;

use super::LOG_PRIORITY;
use crate::metrics::{Clock, Rounded};
use crate::{Context, Error, Evaluation, Hook, Learner, LossReport, Progress, Result, Statistics, StopReason};

/// Seconds between two status lines, when each replaces the one before and when each is a line of a log.
const TERMINAL_INTERVAL: f64 = 0.2;
const LOG_INTERVAL: f64 = 10.0;
const BAR_WIDTH: usize = 10;

/// Shows the loss, the speed, the share of time spent waiting for data and the time left, and announces scores.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProgressBar {
    #[serde(skip)]
    terminal: bool,
    /// Speeds are measured from here, since a resume may be on another machine.
    #[serde(skip)]
    start: Progress,
    #[serde(skip)]
    shown_at: f64,
    #[serde(skip)]
    loss: Option<f64>,
}

impl ProgressBar {
    fn status(&self, progress: &Progress, loss: f64) -> String {
        let seconds = (progress.timing.total() - self.start.timing.total()).max(1e-9);
        let mut line = String::new();
        let _ = match progress.total_steps {
            Some(total) => {
                let share = (progress.step as f64 / total as f64).min(1.0);
                let bar = "#".repeat((share * BAR_WIDTH as f64) as usize);
                let left =
                    seconds * total.saturating_sub(progress.step) as f64 / (progress.step - self.start.step) as f64;
                write!(line, "[{bar:.<BAR_WIDTH$}] {:.0}% ETA {}", (share * 100.0).floor(), Clock(left))
            }
            None => write!(line, "step {}", progress.step),
        };
        let speed = (progress.samples - self.start.samples) as f64 / seconds;
        let waiting = 100.0 * (progress.timing.data - self.start.timing.data) / seconds;
        let (epoch, loss) = (progress.fractional_epoch(), Rounded(loss));
        line + &format!("  epoch {epoch:.2}  loss {loss}  {speed:.0} samples/s  data wait {waiting:.0}%")
    }

    /// Writes over the status line. A closed standard error is no reason to end a run.
    fn show(&self, text: &str) {
        // Wrapping is off for the moment: a status line that wrapped could not be written over.
        let text = match self.terminal {
            true if !text.ends_with('\n') => format!("\x1b[K\x1b[?7l{text}\x1b[?7h\r"),
            true => format!("\x1b[K{text}"),
            false => text.to_owned(),
        };
        let _ = stderr().write_all(text.as_bytes());
    }
}

impl<L: Learner> Hook<L> for ProgressBar {
    fn name(&self) -> &str {
        "progress"
    }

    fn priority(&self) -> i32 {
        LOG_PRIORITY
    }

    fn before_run(&mut self, run: &mut Context<'_, L>) -> Result<()> {
        // A Windows console obeys ANSI codes only once it is asked to.
        self.terminal = stderr().is_terminal() && anstyle_query::windows::enable_ansi_colors() != Some(false);
        self.start = run.progress().clone();
        self.shown_at = self.start.timing.total();
        Ok(())
    }

    fn after_step(&mut self, run: &mut Context<'_, L>, stats: &L::Stats, _: usize) -> Result<()> {
        let now = run.progress().timing.total();
        if now - self.shown_at >= if self.terminal { TERMINAL_INTERVAL } else { LOG_INTERVAL } {
            self.shown_at = now;
            let status = self.status(run.progress(), self.loss.unwrap_or_else(|| stats.loss()));
            self.show(&if self.terminal { status } else { status + "\n" });
        }
        Ok(())
    }

    fn on_loss(&mut self, _: &mut Context<'_, L>, report: &LossReport) -> Result<()> {
        self.loss = Some(report.loss);
        Ok(())
    }

    fn on_evaluation(&mut self, _: &mut Context<'_, L>, evaluation: &Evaluation<L::Stats>) -> Result<()> {
        for (index, score) in evaluation.scores.iter().enumerate() {
            let news = if evaluation.is_best && index == 0 { " (new best)" } else { "" };
            self.show(&format!("step {}, {}: {}{news}\n", evaluation.step, score.dataset, score.metrics));
        }
        Ok(())
    }

    fn after_run(&mut self, run: &mut Context<'_, L>, reason: &StopReason) -> Result<()> {
        let Progress { step, timing, .. } = run.progress();
        let epoch = run.progress().fractional_epoch();
        let steps = if *step == 1 { "step" } else { "steps" };
        let resumes = if self.start.step > 0 { " in all" } else { "" };
        self.show(&format!("{reason}: {step} {steps}, {epoch:.2} epochs, {}{resumes}\n", Clock(timing.total())));
        Ok(())
    }

    fn on_error(&mut self, _: &mut Context<'_, L>, _: &Error) -> Result<()> {
        self.show("");
        Ok(())
    }
}
