//! Assembling a shader from tasks whose tensors have been given places.
//!
//! Memory comes in pages that are no larger than a binding may be. A task reaches a tensor only through the functions
//! that are written here, so any tensor may lie across pages.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::linker::{link, name_of, rename};
use super::number::{decode, encode, type_of};
use super::task::{Operand, THREADS, Task};
use crate::words::{ALIGNMENT, WORD, words_in};

/// A dimension of the grid holds only 65,535 workgroups, so they come in rows of so many.
pub(crate) const GRID_WIDTH: usize = 1 << 15;

/// One of the allocations that a plan works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Space {
    /// The inputs, and then what the memory plan places.
    Arena,
    Constants,
    /// The first failure of a run: the step's number from 1, and a value of two words.
    Status,
    /// By its buffer in the schedule.
    Parameter(usize),
}

/// Some words of a space.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub space: Space,
    pub words: Range<usize>,
}

impl Place {
    fn pages(&self, page_words: usize) -> Range<usize> {
        self.words.start / page_words..self.words.end.div_ceil(page_words)
    }
}

/// A task, and where each of its operands lies.
pub(crate) struct Placed<'a> {
    pub task: &'a Task,
    pub step: usize,
    pub places: Vec<Place>,
}

/// Some words of a page.
#[derive(Clone, Debug)]
pub(crate) struct Binding {
    pub space: Space,
    pub page: usize,
    pub words: Range<usize>,
    pub is_written: bool,
    in_quads: bool,
}

impl Binding {
    fn shares_page(&self, other: &Self) -> bool {
        (self.space, self.page) == (other.space, other.page)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.shares_page(other) && self.words.start < other.words.end && other.words.start < self.words.end
    }
}

/// The fewest bindings that the tasks can do with, the status included.
pub(crate) fn binding_count(tasks: &[Placed], page_words: usize) -> usize {
    let places = tasks.iter().flat_map(|placed| &placed.places);
    1 + HashSet::<_>::from_iter(places.flat_map(|place| place.pages(page_words).map(|page| (place.space, page)))).len()
}

/// What an operand needs bound on each of its pages.
fn pieces(operand: &Operand, place: &Place, page_words: usize) -> Vec<Binding> {
    let piece = |page: usize| {
        let [start, end] =
            [place.words.start, place.words.end].map(|word| word.saturating_sub(page * page_words).min(page_words));
        let words = start - start % (ALIGNMENT / WORD)..end.next_multiple_of(4);
        Binding { space: place.space, page, words, is_written: operand.is_written, in_quads: operand.in_quads }
    };
    place.pages(page_words).map(piece).collect()
}

/// Bindings that cover the pieces, in the order of their first use. Pieces share one wherever they `join`.
fn cover(pieces: &[Binding], join: fn(&Binding, &Binding) -> bool) -> Vec<Binding> {
    let mut bindings: Vec<Binding> = Vec::new();
    for piece in pieces {
        let (mut joined, at) = (piece.clone(), bindings.iter().position(|own| join(own, piece)));
        for own in bindings.extract_if(.., |own| join(own, piece)) {
            joined.words = joined.words.start.min(own.words.start)..joined.words.end.max(own.words.end);
            joined.in_quads &= own.in_quads;
        }
        // wgpu refuses a buffer that one dispatch binds both as read-only and as writable.
        joined.is_written = pieces.iter().any(|other| other.is_written && other.shares_page(piece));
        bindings.insert(at.unwrap_or(bindings.len()), joined);
    }
    bindings
}

/// What one dispatch runs. Binding 0 holds the arguments, and the others follow.
pub(crate) struct Shader {
    pub source: String,
    pub bindings: Vec<Binding>,
    pub arguments: Vec<u32>,
    pub groups: usize,
}

impl Shader {
    /// One task gets a grid of its own. Several run one after another, in a single workgroup.
    ///
    /// If the plan `may_fail`, no parameter is written after it has.
    pub fn new(tasks: &[Placed], page_words: usize, max_bindings: usize, may_fail: bool) -> Self {
        let operands = tasks.iter().flat_map(|placed| placed.task.operands.iter().zip(&placed.places));
        let mut wanted = Vec::from_iter(operands.flat_map(|(operand, place)| pieces(operand, place, page_words)));
        let fails = tasks.iter().any(|placed| placed.task.failure.is_some());
        let is_guarded = may_fail && wanted.iter().any(|one| one.is_written && one.space != Space::Arena);
        if fails || is_guarded {
            wanted.push(Binding { space: Space::Status, page: 0, words: 0..4, is_written: fails, in_quads: true });
        }
        let apart = Some(cover(&wanted, Binding::overlaps)).filter(|all| tasks.len() == 1 && all.len() <= max_bindings);
        let bindings = apart.unwrap_or_else(|| cover(&wanted, Binding::shares_page));

        let mut assembly = Assembly { bindings, page_words, is_guarded, arguments: Vec::new(), pieces: HashMap::new() };
        tasks.iter().enumerate().for_each(|(number, placed)| assembly.add(number, placed));
        let groups = if let [only] = tasks { only.task.groups } else { 1 };
        let source = link(&assembly.main(tasks), &assembly.pieces);
        let arguments = assembly.arguments.iter().map(|&(_, value)| value).collect();
        Self { source, bindings: assembly.bindings, arguments, groups }
    }
}

struct Assembly {
    bindings: Vec<Binding>,
    page_words: usize,
    is_guarded: bool,
    arguments: Vec<(String, u32)>,
    /// Functions, by their names.
    pieces: HashMap<String, String>,
}

impl Assembly {
    fn add(&mut self, number: usize, Placed { task, step, places }: &Placed) {
        let (mut arguments, mut functions) = (task.arguments.clone(), task.functions.clone());
        arguments.push(("groups".into(), task.groups as u32));
        functions.push(format!("fn run(group: u32, t: u32) {{\n{}\n}}", task.body));
        if task.failure.is_some() {
            arguments.push(("step_number".into(), *step as u32 + 1));
            let record = "status[0] = vec4u(step_number, value, 0u);";
            functions.push(format!("fn fail(value: vec2u) {{ if status[0].x == 0u {{ {record} }} }}"));
        }
        for (operand, place) in task.operands.iter().zip(places) {
            let find = |piece: &Binding| self.bindings.iter().position(|own| own.overlaps(piece));
            let bound = Vec::from_iter(pieces(operand, place, self.page_words).iter().filter_map(find));
            let first = self.bindings[bound[0]].words.start;
            arguments.push((format!("{}_at", operand.name), (place.words.start % self.page_words - first) as u32));
            if bound.len() > 1 {
                arguments.push((format!("{}_border", operand.name), (self.page_words - first) as u32));
            }
            functions.extend(self.accessors(operand, &bound, self.is_guarded && place.space != Space::Arena));
        }
        let own = |name: &str| format!("{name}_{number}");
        let of_arguments = arguments.iter().map(|(name, _)| (name.clone(), format!("arguments.{}", own(name))));
        let of_functions = functions.iter().map(|function| (name_of(function).into(), own(name_of(function))));
        let names = HashMap::from_iter(of_arguments.chain(of_functions));
        self.pieces.extend(functions.iter().map(|function| (own(name_of(function)), rename(function, &names))));
        self.arguments.extend(arguments.iter().map(|(name, value)| (own(name), *value)));
    }

    /// Statements that find word `i` of an operand, and `act` on its binding's number and its position there.
    fn at_word(&self, name: &str, bound: &[usize], act: impl Fn(usize, &str) -> String) -> String {
        let mut text = format!("let word = {name}_at + i;\n");
        for (page, &binding) in bound.iter().enumerate() {
            let border = |page: usize| format!("({name}_border + {}u)", page * self.page_words);
            let action =
                act(binding, &if page == 0 { "word".into() } else { format!("(word - {})", border(page - 1)) });
            text +=
                &if page + 1 < bound.len() { format!("if word < {} {{ {action} }}\n", border(page)) } else { action };
        }
        text
    }

    fn accessors(&self, operand: &Operand, bound: &[usize], is_guarded: bool) -> Vec<String> {
        let (name, dtype) = (&operand.name, operand.array.dtype);
        if operand.in_quads {
            let load = |binding: usize, at: &str| match self.bindings[binding].in_quads {
                true => format!("return bitcast<vec4f>(b{binding}[{at} / 4u]);"),
                false => {
                    let words = [0, 1, 2, 3].map(|next| format!("b{binding}[{at} + {next}u]"));
                    format!("return bitcast<vec4f>(vec4u({}));", words.join(", "))
                }
            };
            return vec![format!("fn {name}(i: u32) -> vec4f {{ {} }}", self.at_word(name, bound, load))];
        }
        let load = self.at_word(name, bound, |binding, at| format!("return b{binding}[{at}];"));
        let store = self.at_word(name, bound, |binding, at| format!("b{binding}[{at}] = bits; return;"));
        let guard = if is_guarded { "if status[0].x != 0u { return; }" } else { "" };
        let (bits, set) = match words_in(dtype) {
            1 => (format!("{name}_word(i)"), format!("set_{name}_word(i, {});", encode(dtype, "value"))),
            _ => (
                format!("vec2u({name}_word(2u * i), {name}_word(2u * i + 1u))"),
                format!("set_{name}_word(2u * i, value.x); set_{name}_word(2u * i + 1u, value.y);"),
            ),
        };
        vec![
            format!("fn {name}_word(i: u32) -> u32 {{ {load} }}"),
            format!("fn set_{name}_word(i: u32, bits: u32) {{ {store} }}"),
            format!("fn {name}(i: u32) -> {} {{ return {}; }}", type_of(dtype), decode(dtype, &bits)),
            format!("fn set_{name}(i: u32, value: {}) {{ {guard} {set} }}", type_of(dtype)),
        ]
    }

    /// The entry point, and the declarations.
    fn main(&mut self, tasks: &[Placed]) -> String {
        let (threads, quads) = tasks[0].task.tile.unwrap_or((THREADS, 1));
        self.pieces.insert("tile".into(), format!("var<workgroup> tile: array<vec4f, {quads}>;"));
        self.pieces.insert("scratch".into(), format!("var<workgroup> scratch: array<u32, {}>;", 3 * THREADS));
        let declare = |(number, binding): (usize, &Binding)| {
            let name = if binding.space == Space::Status { "status".into() } else { format!("b{number}") };
            let access = if binding.is_written { "read_write" } else { "read" };
            let element = if binding.in_quads { "vec4u" } else { "u32" };
            format!("@group(0) @binding({}) var<storage, {access}> {name}: array<{element}>;\n", number + 1)
        };
        let in_turn = |number: usize| {
            let run = format!("for (var g = 0u; g < arguments.groups_{number}; g++) {{ run_{number}(g, t); }}");
            format!("{run}\nstorageBarrier();\n")
        };
        let body = match tasks.len() {
            1 => format!("let g = id.y * {GRID_WIDTH}u + id.x; if g < arguments.groups_0 {{ run_0(g, t); }}"),
            count => (0..count).map(in_turn).collect(),
        };
        format!(
            "struct Arguments {{ {} }}
            @group(0) @binding(0) var<uniform> arguments: Arguments;
            {}@compute @workgroup_size({threads})
            fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) t: u32) {{\n{body}\n}}",
            String::from_iter(self.arguments.iter().map(|(name, _)| format!("{name}: u32, "))),
            String::from_iter(self.bindings.iter().enumerate().map(declare)),
        )
    }
}
