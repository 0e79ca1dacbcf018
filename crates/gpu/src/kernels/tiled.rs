//! A product in `float32`, a tile to a workgroup.
//!
//! The workgroup stages some terms of both factors in its own memory, as quads in the direction that they have in their
//! buffers. While it multiplies those, it fetches the next into registers. A thread sums blocks of 4 by 4 results, which
//! lie a part of the tile apart. They leave by way of workgroup memory, so that neighbouring threads store neighbours.

use onnxfit_graph::Binary;
use onnxfit_tensor::DType;

use super::Generator;
use super::fold::{Accumulator, Finish, Fold};
use super::product::{Factor, Product};
use crate::tiles::Tile;
use crate::wgsl::Task;

/// Adds four terms to a block. `c[i]` is a row of it, and `a[k]` and `b[k]` are a term's four rows and four columns.
const ACCUMULATE: &str = "fn accumulate(c: mat4x4f, a: mat4x4f, b: mat4x4f) -> mat4x4f {
    return mat4x4f(
        fma(vec4f(a[3].x), b[3], fma(vec4f(a[2].x), b[2], fma(vec4f(a[1].x), b[1], fma(vec4f(a[0].x), b[0], c[0])))),
        fma(vec4f(a[3].y), b[3], fma(vec4f(a[2].y), b[2], fma(vec4f(a[1].y), b[1], fma(vec4f(a[0].y), b[0], c[1])))),
        fma(vec4f(a[3].z), b[3], fma(vec4f(a[2].z), b[2], fma(vec4f(a[1].z), b[1], fma(vec4f(a[0].z), b[0], c[2])))),
        fma(vec4f(a[3].w), b[3], fma(vec4f(a[2].w), b[2], fma(vec4f(a[1].w), b[1], fma(vec4f(a[0].w), b[0], c[3])))),
    );
}";

/// One factor's part of the tile's code.
struct Staging {
    declare: String,
    fetch: String,
    stage: String,
    /// Gives the thread's blocks of the four terms `quad` as `name0`, `name1` and so on.
    blocks: String,
}

/// `name` is `left` or `right`. Its `extent` rows of the tile start at quad `base` of the workgroup's memory.
fn staging(task: &mut Task, name: &str, factor: &Factor, tile: Tile, [extent, blocks, base]: [usize; 3]) -> Staging {
    let bounds = format!("(r < {name}_rows) & (k < depth)");
    factor.define(task, name, &bounds, factor.in_quads);
    let neighbour = |next: usize| match factor.along_terms {
        true => format!("{name}(z, r, k + {next}u)"),
        false => format!("{name}(z, r + {next}u, k)"),
    };
    let quad =
        if factor.in_quads { neighbour(0) } else { format!("vec4f({})", [0, 1, 2, 3].map(neighbour).join(", ")) };
    task.function(format!("fn {name}_quad(z: u32, r: u32, k: u32) -> vec4f {{ return {quad}; }}"));

    // A block is four quads, a quarter of the extent apart. The odd stride spreads terms over the banks.
    let (quarter, threads, count) = (extent / 4, tile.threads(), extent * tile.depth / 4);
    let slot = |terms: &str, within: &str, rows: &str| {
        format!("tile[{base}u + ({terms}) * {}u + ({within}) * {quarter}u + {rows}]", extent + 1)
    };
    let [mut declare, mut fetch, mut stage] = <[String; 3]>::default();
    for (turn, first) in (0..count).step_by(threads).enumerate() {
        let (own, next) = (format!("(t + {first}u)"), format!("next_{name}{turn}"));
        let run = if factor.along_terms { tile.depth / 4 } else { quarter };
        let (fast, slow) = (format!("{own} % {run}u"), format!("{own} / {run}u"));
        let (block, within) = (format!("{slow} / 4u"), format!("{slow} % 4u"));
        let (r, k, slot) = match factor.along_terms {
            true => (slow, format!("{fast} * 4u"), slot(&fast, &within, &block)),
            false => (format!("{fast} * 4u"), slow, slot(&block, &within, &fast)),
        };
        let guard = if first + threads > count { format!("if {own} < {count}u") } else { String::new() };
        declare += &format!("var {next} = vec4f();\n");
        fetch += &format!("{guard} {{ {next} = {name}_quad(z, {name}_first + {r}, k + {k}); }}\n");
        stage += &format!("{guard} {{ {slot} = {next}; }}\n");
    }
    let block = |at: usize| {
        let rows = format!("{name}_thread + {}u", at * quarter / blocks);
        let quads = ["0u", "1u", "2u", "3u"].map(|within| slot("quad", within, &rows)).join(", ");
        format!("let {name}{at} = {}(mat4x4f({quads}));\n", if factor.along_terms { "transpose" } else { "" })
    };
    Staging { declare, fetch, stage, blocks: (0..blocks).map(block).collect() }
}

impl Generator<'_> {
    pub(super) fn tiled(&mut self, product: &Product) {
        let &Product { batch, rows, columns, depth, .. } = product;
        let (tile, splits) = self.tiles.choose([batch, rows, columns, depth]);
        let mut task = product.base.clone();
        if splits == 1 {
            product.define_store(self, &mut task);
            return self.tasks.push(multiply(task, product, tile, 1, "store(z, m, n, value);"));
        }
        let results = batch * rows * columns;
        let partials = self.temporary(splits * results, DType::F32);
        task.write("split_sum", &partials);
        let store = "set_split_sum(((split * left_rows + m) * batch + z) * right_rows + n, value);";
        self.tasks.push(multiply(task, product, tile, splits, store));

        let (mut task, sum) = (Task::default(), Accumulator::of(Binary::Add, DType::F32));
        task.read("split_sum", &partials);
        let store = |g: &Generator, task: &mut Task| product.store_total(g, task);
        self.fold(Fold::new(results, splits, false), &sum, task, "split_sum(k * lines + line)", Finish::Once(&store));
    }
}

/// The task that sums each of so many `splits` of the terms, and has `store` put away each `value`.
fn multiply(mut task: Task, product: &Product, tile: Tile, splits: usize, store: &str) -> Task {
    let Tile { rows, columns, depth, blocks: [blocks_down, blocks_across] } = tile;
    let (down, across) = (product.rows.div_ceil(rows), product.columns.div_ceil(columns));
    task.argument("batch", product.batch).argument("left_rows", product.rows).argument("right_rows", product.columns);
    task.argument("depth", product.depth).argument("chunk", product.depth.div_ceil(splits).next_multiple_of(depth));
    task.argument("down", down).argument("across", across).function(ACCUMULATE);
    let left = staging(&mut task, "left", &product.factors[0], tile, [rows, blocks_down, 0]);
    let right_base = depth / 4 * (rows + 1);
    let right = staging(&mut task, "right", &product.factors[1], tile, [columns, blocks_across, right_base]);

    let each = |line: &dyn Fn(usize, usize) -> String| -> String {
        (0..blocks_down * blocks_across).map(|at| line(at / blocks_across, at % blocks_across)).collect()
    };
    let (threads, height, width) = (tile.threads(), rows / blocks_down, columns / blocks_across);
    // As arguments, these keep a compiler from unrolling its loops, which would take it many times as long.
    task.argument("quads", depth / 4).argument("block_count", blocks_down * blocks_across);
    task.argument("block_results", height * width);
    let put = |row: usize| format!("tile[(left_thread * 4u + {row}u) * {}u + right_thread] = sums[{row}];", width / 4);
    let body = format!(
        "let right_first = group % across * {columns}u;
        let left_first = group / across % down * {rows}u;
        let z = group / (across * down) % batch;
        let split = group / (across * down * batch);
        let left_thread = t / {threads_across}u;
        let right_thread = t % {threads_across}u;
        let begin = split * chunk;
        let end = min(depth, begin + chunk);
        {declare}
        // Each round multiplies what the one before it fetched.
        for (var k = begin; k < end + {depth}u; k += {depth}u) {{
            {stage}
            workgroupBarrier();
            if k < end {{ {fetch} }}
            if k > begin {{
                for (var quad = 0u; quad < quads; quad++) {{ {blocks}{accumulate} }}
            }}
            workgroupBarrier();
        }}
        for (var block = 0u; block < block_count; block++) {{
            var sums = c0_0;
            {choose}
            {put}
            workgroupBarrier();
            for (var e = t; e < block_results; e += {threads}u) {{
                let m = left_first + block / {blocks_across}u * {height}u + e / {width}u;
                let n = right_first + block % {blocks_across}u * {width}u + e % {width}u;
                let value = tile[e / 4u][e % 4u];
                if (m < left_rows) & (n < right_rows) {{ {store} }}
            }}
            workgroupBarrier();
        }}",
        threads_across = width / 4,
        declare = left.declare + &right.declare + &each(&|i, j| format!("var c{i}_{j} = mat4x4f();\n")),
        stage = left.stage + &right.stage,
        fetch = left.fetch + &right.fetch,
        blocks = left.blocks + &right.blocks,
        accumulate = each(&|i, j| format!("c{i}_{j} = accumulate(c{i}_{j}, left{i}, right{j});\n")),
        choose = each(&|i, j| format!("if block == {}u {{ sums = c{i}_{j}; }}\n", i * blocks_across + j)),
        put = [0, 1, 2, 3].map(put).join("\n"),
    );
    Task { body, groups: splits * product.batch * down * across, tile: Some((threads, tile.quads())), ..task }
}
