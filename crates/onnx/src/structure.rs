//! Walking graphs, and checking that they are well formed.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use crate::error::Checked;
use crate::proto::{AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto};
use crate::tensor::dtype_from_code;

impl GraphProto {
    /// The names of the inputs and the initializers.
    pub(crate) fn sources(&self) -> impl Iterator<Item = &str> {
        let inputs = self.input.iter().map(|input| input.name.as_str());
        inputs.chain(self.initializer.iter().map(|tensor| tensor.name.as_str()))
    }

    /// The values that the graph reads and does not define.
    pub(crate) fn captures(&self) -> Vec<&str> {
        let mut known: HashSet<&str> = self.sources().chain(self.node.iter().flat_map(NodeProto::writes)).collect();
        let outputs = self.output.iter().map(|output| output.name.as_str());
        self.node.iter().flat_map(NodeProto::reads).chain(outputs).filter(|name| known.insert(name)).collect()
    }
}

/// Calls `visit` on each of these nodes and on those of their subgraphs.
pub fn visit_nodes<'a>(nodes: &'a [NodeProto], visit: &mut impl FnMut(&'a NodeProto)) {
    for node in nodes {
        visit(node);
        node.subgraphs().for_each(|graph| visit_nodes(&graph.node, visit));
    }
}

/// Every tensor stored anywhere in a model, with the name that messages give it.
pub(crate) fn stored_tensors(model: &mut ModelProto) -> Vec<(String, &mut TensorProto)> {
    type Found<'a> = Vec<(String, &'a mut TensorProto)>;
    fn in_graph<'a>(graph: &'a mut GraphProto, found: &mut Found<'a>) {
        found.extend(graph.initializer.iter_mut().map(|tensor| (tensor.name.clone(), tensor)));
        in_nodes(&mut graph.node, found);
    }
    fn in_nodes<'a>(nodes: &'a mut [NodeProto], found: &mut Found<'a>) {
        for node in nodes {
            let label = node.label().to_owned();
            in_attributes(&label, &mut node.attribute, found);
        }
    }
    fn in_attributes<'a>(label: &str, attributes: &'a mut [AttributeProto], found: &mut Found<'a>) {
        for attribute in attributes {
            let tensors = attribute.t.as_deref_mut().into_iter().chain(&mut attribute.tensors);
            found.extend(tensors.map(|tensor| (label.to_owned(), tensor)));
            for graph in attribute.g.as_deref_mut().into_iter().chain(&mut attribute.graphs) {
                in_graph(graph, found);
            }
        }
    }
    let mut found = Vec::new();
    in_graph(&mut model.graph, &mut found);
    for function in &mut model.functions {
        in_nodes(&mut function.node, &mut found);
        in_attributes(&function.name, &mut function.attribute_proto, &mut found);
    }
    found
}

/// Checks a model's tensors and wiring, and puts each node after those that it reads from.
pub(crate) fn validate(model: &mut ModelProto) -> Checked<()> {
    crate::sparse::densify(&mut model.graph)?;
    for (name, tensor) in stored_tensors(model) {
        // A tensor of another type is refused only by what reads it, so that all such operators can be listed.
        if dtype_from_code(tensor.data_type.into()).is_some() {
            tensor.check_length().map_err(|reason| format!("tensor '{name}': {reason}"))?;
        }
    }
    let mut names = HashSet::new();
    if let Some(twice) = model.graph.initializer.iter().find(|tensor| !names.insert(&tensor.name)) {
        return Err(format!("two initializers are named '{}'", twice.name));
    }
    if let Some(&missing) = model.graph.captures().first() {
        let reader = model.graph.node.iter().find(|node| node.reads().contains(&missing));
        return Err(match reader {
            Some(node) => format!("node '{}' reads '{missing}', which nothing defines", node.label()),
            None => format!("nothing defines the output '{missing}'"),
        });
    }
    model.functions.iter_mut().try_for_each(|function| sort(&mut function.node))?;
    sort_graph(&mut model.graph)
}

fn sort_graph(graph: &mut GraphProto) -> Checked<()> {
    let sources: HashSet<&str> = graph.sources().collect();
    if let Some(name) = graph.node.iter().flat_map(NodeProto::writes).find(|name| sources.contains(name)) {
        return Err(format!("the value '{name}' is defined twice"));
    }
    sort(&mut graph.node)
}

/// A topological sort that leaves sorted nodes as they are.
fn sort(nodes: &mut Vec<NodeProto>) -> Checked<()> {
    nodes.iter_mut().flat_map(NodeProto::subgraphs_mut).try_for_each(sort_graph)?;
    let mut producers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        if let Some(name) = node.writes().find(|&name| producers.insert(name, index).is_some()) {
            return Err(format!("the value '{name}' is defined twice"));
        }
    }
    let mut waiting_for = vec![0usize; nodes.len()];
    let mut readers = vec![Vec::new(); nodes.len()];
    for (index, node) in nodes.iter().enumerate() {
        for &producer in node.reads().iter().filter_map(|name| producers.get(name)) {
            waiting_for[index] += 1;
            readers[producer].push(index);
        }
    }
    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&index| waiting_for[index] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &reader in &readers[index] {
            waiting_for[reader] -= 1;
            if waiting_for[reader] == 0 {
                ready.push(Reverse(reader));
            }
        }
    }
    if let Some(stuck) = waiting_for.iter().position(|&count| count > 0) {
        return Err(format!("the graph has a cycle, which node '{}' is in or depends on", nodes[stuck].label()));
    }
    if !order.is_sorted() {
        *nodes = order.into_iter().map(|index| std::mem::take(&mut nodes[index])).collect();
    }
    Ok(())
}

/// The values that `wanted` depend on, themselves included. The search does not look behind a `given` value.
pub(crate) fn needed_values<'a>(
    nodes: &'a [NodeProto],
    wanted: impl IntoIterator<Item = &'a str>,
    given: impl Fn(&str) -> bool,
) -> HashSet<&'a str> {
    let producers: HashMap<&str, &NodeProto> =
        nodes.iter().flat_map(|node| node.writes().map(move |name| (name, node))).collect();
    let mut pending: Vec<&str> = wanted.into_iter().collect();
    let mut needed = HashSet::new();
    while let Some(name) = pending.pop() {
        if needed.insert(name) && !given(name) {
            pending.extend(producers.get(name).into_iter().flat_map(|node| node.reads()));
        }
    }
    needed
}
