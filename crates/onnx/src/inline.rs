//! Replacing calls of local functions by their bodies.

use std::collections::HashMap;

use crate::model::opset_version;
use crate::node::canonical_domain;
use crate::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto};
use crate::trace::MAX_DEPTH;
use crate::{Editor, Error, Model, Result, visit_nodes};

/// Functions that call each other twice over double in size at each level.
const MAX_INLINED_BYTES: usize = 1 << 28;

impl NodeProto {
    /// Replaces references to a function's attributes by the caller's values, or else the defaults, or else nothing.
    /// `count` sees each attribute before it is copied.
    pub(crate) fn bind_attributes<E>(
        &mut self,
        caller: &NodeProto,
        function: &FunctionProto,
        count: &mut impl FnMut(&AttributeProto) -> Result<(), E>,
    ) -> Result<(), E> {
        for mut attribute in std::mem::take(&mut self.attribute) {
            let wanted = &attribute.ref_attr_name;
            let mut offered = caller.attribute.iter().chain(&function.attribute_proto);
            if wanted.is_empty() {
                let mut inner_nodes = attribute.g.iter_mut().flat_map(|graph| &mut graph.node);
                inner_nodes.try_for_each(|node| node.bind_attributes(caller, function, count))?;
                self.attribute.push(attribute);
            } else if let Some(given) = offered.find(|given| given.name == *wanted) {
                count(given)?;
                self.attribute.push(AttributeProto { name: attribute.name, ..given.clone() });
            }
        }
        Ok(())
    }

    /// Changes each name that the node reads or writes, and each within its subgraphs.
    pub fn rename(&mut self, new: &mut impl FnMut(&str) -> String) {
        for name in self.input.iter_mut().chain(&mut self.output).filter(|name| !name.is_empty()) {
            *name = new(name);
        }
        for graph in self.subgraphs_mut() {
            let values = graph.input.iter_mut().chain(&mut graph.output).chain(&mut graph.value_info);
            let names = values.map(|value| &mut value.name).chain(graph.initializer.iter_mut().map(|x| &mut x.name));
            names.for_each(|name| *name = new(name));
            graph.node.iter_mut().for_each(|node| node.rename(new));
        }
    }
}

struct Inliner<'a> {
    model: &'a Model,
    editor: Editor,
    /// A function's own Constant nodes are in the main graph once for all its calls, so its weights stay shared.
    constants: HashMap<*const NodeProto, String>,
    bytes: usize,
}

impl Model {
    /// A copy with no local functions. Their values are named after the call, as in `block/hidden`.
    pub fn with_functions_inlined(&self) -> Result<Model> {
        self.check_inlined_size()?;
        let mut inliner = Inliner { model: self, editor: self.edit(), constants: HashMap::new(), bytes: 0 };
        let nodes = std::mem::take(&mut inliner.editor.graph_mut().node);
        let nodes = inliner.inline(nodes, 0)?;
        let mut editor = inliner.editor;
        editor.graph_mut().node.extend(nodes);
        let proto = editor.proto_mut();
        for set in std::mem::take(&mut proto.functions).into_iter().flat_map(|function| function.opset_import) {
            if opset_version(&proto.opset_import, canonical_domain(&set.domain)).is_none() {
                proto.opset_import.push(set);
            }
        }
        editor.finish()
    }

    /// Refuses functions that would be too large once written out, as a trace writes them too.
    pub(crate) fn check_inlined_size(&self) -> Result<()> {
        let bytes = self.inlined_bytes(&self.graph().node, 0, &mut HashMap::new());
        if bytes > MAX_INLINED_BYTES { Err(self.too_large_to_inline()) } else { Ok(()) }
    }

    /// What the bodies of these calls take once they are written out, but for names and bound attributes.
    fn inlined_bytes(
        &self,
        nodes: &[NodeProto],
        depth: usize,
        known: &mut HashMap<*const FunctionProto, usize>,
    ) -> usize {
        let mut total = 0usize;
        visit_nodes(nodes, &mut |node| {
            let Some(function) = self.function(node).filter(|_| depth <= MAX_DEPTH) else { return };
            let key = std::ptr::from_ref(function);
            if !known.contains_key(&key) {
                let own: usize = function
                    .node
                    .iter()
                    .filter(|node| node.constant_tensor().is_none())
                    .map(|node| node.memory())
                    .sum();
                let called = self.inlined_bytes(&function.node, depth + 1, known);
                known.insert(key, own.saturating_add(called));
            }
            total = total.saturating_add(known[&key]);
        });
        total
    }

    fn too_large_to_inline(&self) -> Error {
        self.invalid(format!("its functions, written out, are past the limit of {MAX_INLINED_BYTES} bytes"))
    }
}

impl Inliner<'_> {
    fn inline(&mut self, nodes: Vec<NodeProto>, depth: usize) -> Result<Vec<NodeProto>> {
        if depth > MAX_DEPTH {
            let reason = format!("functions and subgraphs are nested past the limit of {MAX_DEPTH}");
            return Err(self.model.invalid(reason));
        }
        let mut inlined = Vec::new();
        for mut node in nodes {
            if let Some(function) = self.model.function(&node) {
                let body = self.body(function, &node)?;
                inlined.extend(self.inline(body, depth + 1)?);
                continue;
            }
            for GraphProto { node: inner, .. } in node.subgraphs_mut() {
                *inner = self.inline(std::mem::take(inner), depth + 1)?;
            }
            inlined.push(node);
        }
        Ok(inlined)
    }

    fn body(&mut self, function: &FunctionProto, caller: &NodeProto) -> Result<Vec<NodeProto>> {
        let Self { model, editor, constants, bytes } = self;
        let mut spend = |more: usize| {
            *bytes = bytes.saturating_add(more);
            if *bytes > MAX_INLINED_BYTES { Err(model.too_large_to_inline()) } else { Ok(()) }
        };
        let given = caller.input.iter().cloned().chain(std::iter::repeat(String::new()));
        let mut names: HashMap<String, String> = function.input.iter().cloned().zip(given).collect();
        let results = || function.output.iter().zip(&caller.output).filter(|(_, actual)| !actual.is_empty());
        results().for_each(|(formal, actual)| _ = names.entry(formal.clone()).or_insert_with(|| actual.clone()));

        let mut body = Vec::new();
        for original in &function.node {
            let mut node = original.clone();
            if let ([name], Some(_)) = (&original.output[..], original.constant_tensor())
                && !names.contains_key(name)
            {
                let shared = constants.entry(original).or_insert_with(|| {
                    let alone = NodeProto { name: String::new(), output: Vec::new(), ..node };
                    editor.add_value(&format!("{}/{name}", function.name), alone)
                });
                names.insert(name.clone(), shared.clone());
                continue;
            }
            spend(node.memory() + caller.label().len() * (1 + node.output.len()))?;
            node.bind_attributes(caller, function, &mut |given| spend(given.memory()))?;
            node.name = editor.fresh_name(&format!("{}/{}", caller.label(), original.label()));
            node.rename(&mut |name| {
                let fresh = || editor.fresh_name(&format!("{}/{name}", caller.label()));
                names.entry(name.to_owned()).or_insert_with(fresh).clone()
            });
            body.push(node);
        }
        for (formal, actual) in results().filter(|(formal, actual)| names[*formal] != **actual) {
            body.push(NodeProto::new("Identity", &[&names[formal]], &[actual]));
        }
        Ok(body)
    }
}
