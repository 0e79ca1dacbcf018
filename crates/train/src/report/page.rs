//! The layout of the report.

use std::fmt;

use toml::Table;

use super::chart::Chart;
use super::{Escaped, History, INTERVAL};
use crate::metrics::{Clock, Rounded};
use crate::{Baseline, Progress};

/// The number of the best model's metrics that head the page.
const HEADLINE_METRICS: usize = 5;
/// The number of charts of the loss and other metrics that are shown without a click.
const OPEN_CHARTS: usize = 5;

pub struct Page<'a> {
    pub title: &'a str,
    pub ending: Option<&'a str>,
    pub progress: &'a Progress,
    pub baselines: &'a [Baseline],
    pub history: &'a History,
    pub settings: &'a Table,
}

impl Page<'_> {
    fn write_summary(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Progress { step, samples, total_steps, timing, .. } = self.progress;
        let mut tile =
            |label: &str, value: &dyn fmt::Display| write!(f, "<div><dt>{}<dd>{value}</div>", Escaped(label));
        if let Some(best) = &self.history.best {
            for (metric, value) in best.metrics.measured().take(HEADLINE_METRICS) {
                let mut shown = Rounded(value).to_string();
                for (name, metrics) in self.baselines.iter().take(1).flat_map(Baseline::named) {
                    shown.extend(metrics.get(metric).map(|value| format!("<small>{name} {}</small>", Rounded(value))));
                }
                tile(&format!("{} {metric}", best.dataset), &shown)?;
            }
            let note = if best.step == 0 { "<small>training has not beaten it</small>" } else { "" };
            tile("best model", &format_args!("step {}{note}", best.step))?;
        }
        tile("steps", &total_steps.map_or(step.to_string(), |total| format!("{step} / {total}")))?;
        tile("epochs", &format_args!("{:.2}", self.progress.fractional_epoch()))?;
        tile("time", &Clock(timing.total()))?;
        tile("samples a second", &format_args!("{:.0}", *samples as f64 / timing.total().max(1e-9)))
    }

    fn write_charts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let History { loss, lr, scores, .. } = self.history;
        let chart = |title, curves| Chart { title, curves, last_step: self.progress.step };
        let mut charts = vec![chart("loss", vec![("train", 0, loss)])];
        let mut datasets = Vec::new();
        for score in scores {
            let colour = 1 + position_or_push(&mut datasets, |name| *name == &score.dataset, &score.dataset);
            let index =
                position_or_push(&mut charts, |own| own.title == score.metric, chart(&score.metric, Vec::new()));
            charts[index].curves.push((&score.dataset, colour, &score.curve));
        }
        let more = charts.split_off(charts.len().min(OPEN_CHARTS));
        charts.push(chart("learning rate", vec![("train", 0, lr)]));
        let grid = |charts: &[Chart]| charts.iter().map(Chart::to_string).collect::<String>();
        write!(f, "<div class='charts'>{}</div>", grid(&charts))?;
        if !more.is_empty() {
            let count = more.len();
            write!(
                f,
                "<details><summary>{count} more metrics</summary><div class='charts'>{}</div></details>",
                grid(&more)
            )?;
        }
        Ok(())
    }

    fn write_timing(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let timing = &self.progress.timing;
        let accounts = [
            ("learning", timing.learning),
            ("waiting for data", timing.data),
            ("snapshots and waiting for scores", timing.evaluation),
            ("saving", timing.saving),
            ("other", timing.other),
        ];
        let percent = |seconds: f64| 100.0 * seconds / timing.total().max(1e-9);
        f.write_str("<div class='bar'>")?;
        for (colour, (_, seconds)) in accounts.into_iter().enumerate() {
            write!(f, "<i class='c{colour}' style='width:{:.2}%'></i>", percent(seconds))?;
        }
        f.write_str("</div>")?;
        for (colour, (name, seconds)) in accounts.into_iter().enumerate() {
            write!(f, "<span class='key c{colour}'>{name}: {} ({:.0}%)</span>", Clock(seconds), percent(seconds))?;
        }
        Ok(())
    }

    fn write_settings(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (key, value) in self.settings {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            write!(f, "<div><dt>{}<dd>{}</div>", Escaped(key), Escaped(&text))?;
        }
        Ok(())
    }
}

fn position_or_push<T>(items: &mut Vec<T>, matches: impl Fn(&T) -> bool, new: T) -> usize {
    items.iter().position(matches).unwrap_or_else(|| {
        items.push(new);
        items.len() - 1
    })
}

impl fmt::Display for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(include_str!("head.html"))?;
        if self.ending.is_none() {
            write!(f, "<meta http-equiv='refresh' content='{}'>", 2.0 * INTERVAL)?;
        }
        let (title, status) = (Escaped(self.title), Escaped(self.ending.unwrap_or("running")));
        write!(f, "<title>{title} - onnxfit</title><header><h1>{title}</h1><p>{status}</p></header>")?;
        f.write_str("<dl class='tiles'>")?;
        self.write_summary(f)?;
        f.write_str("</dl>")?;
        self.write_charts(f)?;
        f.write_str("<section><h2>Where the time went</h2>")?;
        self.write_timing(f)?;
        f.write_str("</section>")?;
        if let Some(best) = &self.history.best {
            write!(f, "<div class='findings'>{}{}{}</div>", best.by_class, best.calibration, best.residuals)?;
            write!(f, "<div class='mistakes'>{}</div>{}", best.mistakes, best.objects)?;
        }
        f.write_str("<section><h2>Settings</h2><dl class='settings'>")?;
        self.write_settings(f)?;
        f.write_str("</dl></section></html>\n")
    }
}
