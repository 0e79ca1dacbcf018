//! Where the time of a session's runs went.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use onnxfit_schedule::{Schedule, Step};

use crate::memory::Bytes;

/// How many of the slowest nodes are shown.
const SHOWN_NODES: usize = 30;
const SHOWN_GAPS: usize = 15;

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
    /// Those that it had to read and write, at the least.
    pub bytes: f64,
}

/// What a device can do in a second, at best.
#[derive(Clone, Copy, Debug)]
pub struct Roofline {
    /// Multiplications and additions.
    pub flops: f64,
    /// Bytes read and written, beyond the cores' own caches.
    pub bandwidth: f64,
}

impl StepTime {
    /// For each step of a schedule that has had so many runs.
    pub fn of(schedule: &Schedule, times: &[Duration], runs: u64) -> Vec<Self> {
        let runs = runs - u64::from(runs > 1);
        let step_time = |(step, &time): (&Step, &Duration)| Self {
            node: schedule.graph.nodes()[step.node].name.to_string(),
            kind: step.kernel.name(),
            time,
            flops: runs as f64 * schedule.flops(step),
            bytes: runs as f64 * schedule.bytes(step),
        };
        schedule.steps.iter().zip(times).map(step_time).collect()
    }
}

/// What one run of a plan passes between the host and a GPU.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Traffic {
    /// How many there have been.
    pub runs: u64,
    pub dispatches: usize,
    pub submissions: usize,
    pub host_calls: usize,
    pub read_bytes: usize,
    /// The most that all the device's plans and parameters have held there.
    pub peak_bytes: usize,
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dispatches, submissions, host_calls, read_bytes, peak_bytes, .. } = *self;
        write!(f, "each step: {dispatches} dispatches, {submissions} submissions, {host_calls} host calls, ")?;
        writeln!(f, "{read_bytes} bytes read back\nGPU memory: at most {}", Bytes(peak_bytes))
    }
}

/// The steps of a session's plans, and on a GPU the traffic of the plan that ran most. It displays as a table by kind of
/// kernel, one by node and, where the device has a roofline, one of the nodes that are furthest from it.
#[derive(Clone, Debug, Default)]
pub struct Profile(pub Vec<StepTime>, pub Option<Traffic>, pub Option<Roofline>);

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
            let rate = if flops > 0.0 && seconds > 0.0 { format!("{:.1}", flops / seconds / 1e9) } else { "-".into() };
            let (share, name) = (100.0 * seconds / all.0.max(f64::MIN_POSITIVE), name.replace(char::is_control, " "));
            writeln!(f, "{:>11.2} {share:>5.1}% {rate:>8}  {name}", 1e3 * seconds)?;
        }
        Ok(())
    }

    fn gaps(&self, f: &mut fmt::Formatter<'_>, Roofline { flops, bandwidth }: Roofline) -> fmt::Result {
        // The seconds taken, and those of the bounds that arithmetic and memory set.
        let (mut sums, mut all) = (HashMap::<String, [f64; 3]>::new(), [0.0; 3]);
        for step in &self.0 {
            let bounds = [step.flops / flops, step.bytes / bandwidth];
            let larger = usize::from(bounds[1] > bounds[0]);
            for sum in [sums.entry(format!("{}: {}", step.node, step.kind)).or_default(), &mut all] {
                sum[0] += step.time.as_secs_f64();
                sum[1 + larger] += bounds[larger];
            }
        }
        let (mut rows, gap) =
            (Vec::from_iter(sums), |[taken, arithmetic, memory]: [f64; 3]| taken - arithmetic - memory);
        rows.sort_by(|(_, a), (_, b)| gap(*b).total_cmp(&gap(*a)));
        rows.truncate(SHOWN_GAPS);
        let peaks = format!("{:.0} GFLOP/s and {:.0} GB/s", flops / 1e9, bandwidth / 1e9);
        writeln!(f, "{:>11} {:>11} {:>10}  furthest from the roofline of {peaks}", "ms", "bound, ms", "set by")?;
        for (name, [taken, arithmetic, memory]) in rows.into_iter().chain([("all steps".to_owned(), all)]) {
            let (cause, name) =
                (if arithmetic > memory { "arithmetic" } else { "memory" }, name.replace(char::is_control, " "));
            writeln!(f, "{:>11.2} {:>11.2} {cause:>10}  {name}", 1e3 * taken, 1e3 * (arithmetic + memory))?;
        }
        Ok(())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table(f, "by kind", |step| step.kind.to_owned())?;
        writeln!(f)?;
        self.table(f, "by node, slowest first", |step| format!("{}: {}", step.node, step.kind))?;
        if let Some(roofline) = self.2 {
            writeln!(f)?;
            self.gaps(f, roofline)?;
        }
        self.1.iter().try_for_each(|traffic| write!(f, "\n{traffic}"))
    }
}
