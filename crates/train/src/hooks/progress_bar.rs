//! Progress on standard error.

use std::io::{Write, stderr};
use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressFinish, ProgressStyle};
use serde::Deserialize;

use super::LOG_PRIORITY;
use crate::metrics::{Clock, Rounded};
use crate::{Context, Error, Evaluation, Hook, Learner, LossReport, Progress, Result, Statistics, StopReason};

/// Seconds between two status lines, when each replaces the one before and when each is a line of a log.
const TERMINAL_INTERVAL: f64 = 0.2;
const LOG_INTERVAL: f64 = 10.0;

/// The bars of all this process's runs. They are drawn only if standard error is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes whole lines to standard error, above any progress bar. If that is closed, they are lost and the run goes on.
#[doc(hidden)]
pub fn print_above_progress(lines: &[u8]) {
    // `suspend` panics if the terminal has just been closed. A bar comes back with its next update.
    let _ = BARS.clear().and(stderr().write_all(lines));
}

/// Shows the loss, the speed, the share of time spent waiting for data and the time left, and announces scores.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProgressBar {
    #[serde(skip)]
    bar: Option<indicatif::ProgressBar>,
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
        let line = match progress.total_steps {
            Some(total) => {
                let share = (progress.step as f64 / total as f64).min(1.0);
                let left =
                    seconds * total.saturating_sub(progress.step) as f64 / (progress.step - self.start.step) as f64;
                format!("{:.0}% ETA {}", (share * 100.0).floor(), Clock(left))
            }
            None => format!("step {}", progress.step),
        };
        let speed = (progress.samples - self.start.samples) as f64 / seconds;
        let waiting = 100.0 * (progress.timing.data - self.start.timing.data) / seconds;
        let (epoch, loss) = (progress.fractional_epoch(), Rounded(loss));
        line + &format!("  epoch {epoch:.2}  loss {loss}  {speed:.0} samples/s  data wait {waiting:.0}%")
    }
}

fn new_bar(total_steps: Option<u64>) -> indicatif::ProgressBar {
    let (bar, template) = match total_steps {
        Some(total) => (indicatif::ProgressBar::new(total), "[{bar:10}] {wide_msg}"),
        None => (indicatif::ProgressBar::no_length(), "{wide_msg}"),
    };
    let bar = BARS.add(bar).with_finish(ProgressFinish::AndClear);
    bar.with_style(ProgressStyle::with_template(template).expect("the template is sound").progress_chars("#."))
}

impl<L: Learner> Hook<L> for ProgressBar {
    fn name(&self) -> &str {
        "progress"
    }

    fn priority(&self) -> i32 {
        LOG_PRIORITY
    }

    fn before_run(&mut self, run: &mut Context<'_, L>) -> Result<()> {
        self.start = run.progress().clone();
        self.shown_at = self.start.timing.total();
        Ok(())
    }

    fn after_step(&mut self, run: &mut Context<'_, L>, stats: &L::Stats, _: usize) -> Result<()> {
        let now = run.progress().timing.total();
        let is_logged = BARS.is_hidden();
        if now - self.shown_at >= if is_logged { LOG_INTERVAL } else { TERMINAL_INTERVAL } {
            self.shown_at = now;
            let status = self.status(run.progress(), self.loss.unwrap_or_else(|| stats.loss()));
            if is_logged {
                print_above_progress((status + "\n").as_bytes());
            } else {
                let bar = self.bar.get_or_insert_with(|| new_bar(run.progress().total_steps));
                bar.set_position(run.progress().step);
                bar.set_message(status);
            }
        }
        Ok(())
    }

    fn on_loss(&mut self, _: &mut Context<'_, L>, report: &LossReport) -> Result<()> {
        self.loss = Some(report.loss);
        Ok(())
    }

    fn on_evaluation(&mut self, run: &mut Context<'_, L>, evaluation: &Evaluation<L::Stats>) -> Result<()> {
        for (index, score) in evaluation.scores.iter().enumerate() {
            let news = if evaluation.is_best && !run.is_start_best && index == 0 { " (new best)" } else { "" };
            print_above_progress(
                format!("step {}, {}: {}{news}\n", evaluation.step, score.dataset, score.metrics).as_bytes(),
            );
        }
        Ok(())
    }

    fn after_run(&mut self, run: &mut Context<'_, L>, reason: &StopReason) -> Result<()> {
        self.bar = None;
        let Progress { step, timing, .. } = run.progress();
        let epoch = run.progress().fractional_epoch();
        let steps = if *step == 1 { "step" } else { "steps" };
        let resumes = if self.start.step > 0 { " in all" } else { "" };
        print_above_progress(
            format!("{reason}: {step} {steps}, {epoch:.2} epochs, {}{resumes}\n", Clock(timing.total())).as_bytes(),
        );
        for baseline in run.baselines {
            for (name, metrics) in baseline.named() {
                print_above_progress(format!("baseline on {}, {name}: {metrics}\n", baseline.dataset).as_bytes());
            }
        }
        Ok(())
    }

    fn on_error(&mut self, _: &mut Context<'_, L>, _: &Error) -> Result<()> {
        self.bar = None;
        Ok(())
    }
}
