//! Where the time of a session's runs went.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

/// How many of the slowest nodes are shown.
const SHOWN_NODES: usize = 30;

/// How long one step of a plan took, over the plan's runs. The first, which finds its memory cold, is left out unless
/// it is the only one.
#[derive(Clone, Debug)]
pub struct StepTime {
    /// The name of the first node that the step covers.
    pub node: String,
    /// What kind of kernel it is.
    pub kind: &'static str,
    /// Wall time.
    pub time: Duration,
    /// The multiplications and additions of a product or a convolution as it is defined, whatever a kernel saves.
    pub flops: f64,
}

/// The steps of a session's plans. It displays as a table by kind of kernel, and one by node.
#[derive(Clone, Debug, Default)]
pub struct Profile(pub Vec<StepTime>);

impl Profile {
    fn table(&self, f: &mut fmt::Formatter<'_>, title: &str, name: impl Fn(&StepTime) -> String) -> fmt::Result {
        let mut sums: HashMap<String, (f64, f64)> = HashMap::new();
        for step in &self.0 {
            let (seconds, flops) = sums.entry(name(step)).or_default();
            (*seconds, *flops) = (*seconds + step.time.as_secs_f64(), *flops + step.flops);
        }
        let mut rows = Vec::from_iter(sums);
        rows.sort_by(|(_, a), (_, b)| b.0.total_cmp(&a.0));
        let all = rows.iter().fold((0.0, 0.0), |sum, (_, row)| (sum.0 + row.0, sum.1 + row.1));
        rows.truncate(SHOWN_NODES);
        writeln!(f, "{:>11} {:>6} {:>8}  {title}", "ms", "share", "GFLOP/s")?;
        for (name, (seconds, flops)) in rows.into_iter().chain([("all".to_owned(), all)]) {
            let rate = if flops > 0.0 { format!("{:.1}", flops / seconds / 1e9) } else { "-".into() };
            let (share, name) = (100.0 * seconds / all.0.max(f64::MIN_POSITIVE), name.replace(char::is_control, " "));
            writeln!(f, "{:>11.2} {share:>5.1}% {rate:>8}  {name}", 1e3 * seconds)?;
        }
        Ok(())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table(f, "by kind", |step| step.kind.to_owned())?;
        writeln!(f)?;
        self.table(f, "by node, slowest first", |step| format!("{}: {}", step.node, step.kind))
    }
}
