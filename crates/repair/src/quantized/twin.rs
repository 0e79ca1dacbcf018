//! Making the float twin of a quantised model.

use std::collections::{BTreeSet, HashMap, HashSet};

use onnxfit_onnx::proto::{GraphProto, NodeProto, TensorProto};
use onnxfit_onnx::{Editor, Model, dtype_code};
use onnxfit_tensor::{DType, Tensor};

use super::codes::{self, Codes};
use super::{FLOAT_SUFFIX, Quantized};
use crate::Result;
use crate::graphs::drop_unused;

/// Operators that may move codes about before they are dequantised.
const MOVES: [&str; 7] = ["Gather", "Transpose", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"];
/// Times this, a code's fraction lies left of the point, where Round leaves it alone.
const WHOLE: f32 = (1u64 << 40) as f32;

pub(super) fn of(model: &Model) -> Result<(Model, Quantized)> {
    let mut twin = Twin { model, editor: model.edit(), quantized: Quantized::default(), floats: HashMap::new() };
    let mut graph = model.graph().clone();
    twin.convert(&mut graph)?;
    twin.editor.graph_mut().node = graph.node;
    twin.editor.prune();
    Ok((twin.editor.finish()?, twin.quantized))
}

struct Twin<'a> {
    model: &'a Model,
    editor: Editor,
    quantized: Quantized,
    /// The dequantised weights, by the names of their codes and their scales.
    floats: HashMap<[String; 2], String>,
}

impl Twin<'_> {
    fn convert(&mut self, graph: &mut GraphProto) -> Result<()> {
        graph.node.iter_mut().flat_map(NodeProto::subgraphs_mut).try_for_each(|inner| self.convert(inner))?;
        let old = std::mem::take(&mut graph.node);
        let places = old.iter().enumerate().flat_map(|(place, node)| node.writes().map(move |name| (name, place)));
        let (places, mut replaced) = (HashMap::from_iter(places), Vec::new());
        for node in &old {
            let mut patch =
                Patch { twin: self, old: &old, places: &places, stored: &graph.initializer, node, new: Vec::new() };
            match patch
                .replace()
                .map_err(|cause| patch.twin.model.refusal(format!("node `{}`: {cause}", node.label())))?
            {
                Some(stand_in) => replaced.push(stand_in),
                None => patch.new = vec![node.clone()],
            }
            graph.node.append(&mut patch.new);
        }
        drop_unused(graph);
        let live: HashSet<&str> = graph.node.iter().flat_map(NodeProto::writes).collect();
        for (name, last) in replaced {
            let (mut gone, mut pending) = (BTreeSet::new(), last.reads());
            while let Some(value) = pending.pop() {
                let place = places.get(value).filter(|&&place| !live.contains(value) && gone.insert(place));
                pending.extend(place.into_iter().flat_map(|&place| old[place].reads()));
            }
            self.quantized
                .originals
                .insert(name, gone.into_iter().map(|place| old[place].clone()).chain([last]).collect());
        }
        Ok(())
    }
}

/// The float nodes that stand for one quantised node.
struct Patch<'a, 'model> {
    twin: &'a mut Twin<'model>,
    old: &'a [NodeProto],
    places: &'a HashMap<&'a str, usize>,
    stored: &'a [TensorProto],
    node: &'a NodeProto,
    new: Vec<NodeProto>,
}

/// `None` if a node has a form that is not known.
type Known<T> = Result<Option<T>, String>;

fn input(node: &NodeProto, index: usize) -> &str {
    node.input.get(index).map_or("", String::as_str)
}

impl<'a> Patch<'a, '_> {
    fn producer(&self, value: &str) -> Option<&'a NodeProto> {
        self.places.get(value).map(|&place| &self.old[place])
    }

    fn stored(&self, name: &str) -> Option<TensorProto> {
        let local = || self.stored.iter().find(|stored| stored.name == name).or(self.producer(name)?.constant_tensor());
        let found = self.twin.model.stored(name).or_else(local).cloned();
        found.or_else(|| self.stored(input(self.producer(name).filter(|node| node.is("Identity"))?, 0)))
    }

    fn numbers(&self, name: &str, default: f32) -> Result<Vec<f32>, String> {
        if name.is_empty() {
            return Ok(vec![default]);
        }
        Ok(Codes::of(
            &self.stored(name).ok_or_else(|| format!("`{name}` is computed, and only stored ones are read"))?,
        )?
        .values)
    }

    fn add(&mut self, mut node: NodeProto) -> String {
        let name = self.twin.editor.fresh_name(&format!("{}/{}", self.node.label(), node.op_type));
        (node.name, node.output) = (name.clone(), vec![name.clone()]);
        self.new.push(node);
        name
    }

    fn op(&mut self, op_type: &str, inputs: &[&str]) -> String {
        self.add(NodeProto::new(op_type, inputs, &[]))
    }

    fn with(&mut self, op_type: &str, x: &str, number: f32) -> String {
        let constant = self.add(NodeProto::new("Constant", &[], &[]).with("value", &Tensor::scalar(number)));
        self.op(op_type, &[x, &constant])
    }

    /// The name of the weight with these codes and scales, which `make` gives if it is new.
    fn weight(
        &mut self,
        names: [&str; 2],
        make: impl FnOnce(&Self) -> Result<Tensor, String>,
    ) -> Result<String, String> {
        let key = names.map(str::to_owned);
        if let Some(name) = self.twin.floats.get(&key) {
            return Ok(name.clone());
        }
        let tensor = make(self).map_err(|cause| format!("`{}`: {cause}", names[0]))?;
        let name = self.twin.editor.add_initializer(&format!("{}{FLOAT_SUFFIX}", names[0]), &tensor);
        let dtype = self.stored(names[1]).and_then(|scales| scales.ty()).map_or(DType::F32, |ty| ty.dtype);
        self.twin.quantized.weights.insert(name.clone(), dtype);
        self.twin.floats.insert(key, name.clone());
        Ok(name)
    }

    /// Adds the float nodes. Gives the name of the one that is swapped back on saving, and what it is swapped for.
    fn replace(&mut self) -> Known<(String, NodeProto)> {
        let (node, mut original) = (self.node, self.node.clone());
        let (at, setting) = (|index| input(node, index), |name, default| node.int(name).unwrap_or(default));
        let (value, bias) = match node.op_type.as_str() {
            "DequantizeLinear" => {
                let value = self.dequantized(
                    [at(0), at(1), at(2)],
                    setting("axis", 1),
                    setting("block_size", 0).max(0) as usize,
                )?;
                (value.map(|value| self.op("Identity", &[&value])), None)
            }
            "GatherBlockQuantized" => (self.gather()?, None),
            "MatMulNBits" if at(4).is_empty() => (self.product_of_blocks()?, Some(5)),
            "DynamicQuantizeMatMul" => (self.product(Some(at(0)), [at(1), at(2), at(3)])?, Some(4)),
            "MatMulIntegerToFloat" => (self.product(self.before_quantizing(at(0)), [at(1), at(3), at(5)])?, Some(6)),
            "Mul" => (self.scaled_product()?, None),
            _ => (None, None),
        };
        let Some(value) = value else { return Ok(None) };
        if let Some(bias) = bias.filter(|&bias| !at(bias).is_empty()) {
            original.input.truncate(bias);
            self.op("Add", &[&value, at(bias)]);
        }
        self.new.last_mut().into_iter().for_each(|last| last.output.clone_from(&node.output));
        Ok(Some((value, original)))
    }

    /// The floats that a value's codes stand for.
    fn dequantized(&mut self, [codes, scale, zero]: [&str; 3], axis: i64, block: usize) -> Known<String> {
        if let Some(stored) = self.stored(codes) {
            let make = |own: &Self| {
                Codes::of(&stored)?.dequantize(&own.numbers(scale, 1.0)?, &own.numbers(zero, 0.0)?, axis, block)
            };
            return self.weight([codes, scale], make).map(Some);
        }
        let one = |name, default| self.numbers(name, default).ok().filter(|all| all.len() == 1).map(|all| all[0]);
        let Some((source, (step, offset))) = self.producer(codes).zip(one(scale, 1.0).zip(one(zero, 0.0))) else {
            return Ok(None);
        };
        if source.is_any(&MOVES) {
            let moved = self.dequantized([input(source, 0), scale, zero], axis, block)?;
            return Ok(moved.map(|moved| {
                self.add(NodeProto { input: [&[moved], &source.input[1..]].concat(), ..source.clone() })
            }));
        }
        let codes = if source.op_type == "QuantizeLinear" { self.rounded(source)? } else { None };
        Ok(codes.map(|codes| self.with("Sub", &codes, offset)).map(|centred| self.with("Mul", &centred, step)))
    }

    /// The codes of an activation as floats, whose gradient goes straight through the rounding.
    fn rounded(&mut self, quantize: &NodeProto) -> Known<String> {
        let (scales, zeros) = (self.numbers(input(quantize, 1), 1.0)?, self.numbers(input(quantize, 2), 0.0)?);
        let named =
            quantize.int("output_dtype").filter(|&code| code > 0).map_or(dtype_code(DType::U8), |code| code as i32);
        let range = codes::range(self.stored(input(quantize, 2)).map_or(named, |zero| zero.data_type));
        let (&[scale], &[zero], Some((least, greatest))) = (&scales[..], &zeros[..], range) else { return Ok(None) };
        let mut exact = input(quantize, 0).to_owned();
        for (op_type, number) in [("Div", scale), ("Max", least - zero), ("Min", greatest - zero)] {
            exact = self.with(op_type, &exact, number);
        }
        // Round passes no gradient, so `fixed` is `exact` without one.
        let whole = self.with("Mul", &exact, WHOLE);
        let (whole, rounded) = (self.op("Round", &[&whole]), self.op("Round", &[&exact]));
        let fixed = self.with("Div", &whole, WHOLE);
        let nothing = self.op("Sub", &[&exact, &fixed]);
        let code = self.op("Add", &[&rounded, &nothing]);
        Ok(Some(self.with("Add", &code, zero)))
    }

    /// What was quantised by its own range. That range depends on the whole batch, so the twin does not round it.
    fn before_quantizing(&self, codes: &str) -> Option<&'a str> {
        self.producer(codes).filter(|node| node.is("DynamicQuantizeLinear")).map(|node| input(node, 0))
    }

    fn product(&mut self, x: Option<&str>, weight: [&str; 3]) -> Known<String> {
        let Some(x) = x else { return Ok(None) };
        let dynamic = self.before_quantizing(weight[0]).map(str::to_owned);
        let weight = if dynamic.is_some() { dynamic } else { self.dequantized(weight, -1, 0)? };
        Ok(weight.map(|weight| self.op("MatMul", &[x, &weight])))
    }

    /// A product of integers, cast to floats, times the product of its operands' scales.
    fn scaled_product(&mut self) -> Known<String> {
        let source = |value: &str, op_type| self.producer(value).filter(|node| node.is(op_type));
        let parts = [[0, 1], [1, 0]].into_iter().find_map(|[product, scales]| {
            let product = source(input(source(input(self.node, product), "Cast")?, 0), "MatMulInteger")?;
            let own = source(input(product, 0), "DynamicQuantizeLinear")?.output.get(1)?;
            let scales = source(input(self.node, scales), "Mul").filter(|scales| scales.input.contains(own))?;
            Some((product, scales.input.iter().find(|scale| *scale != own)?))
        });
        let Some((product, scale)) = parts else { return Ok(None) };
        self.product(self.before_quantizing(input(product, 0)), [input(product, 1), scale, input(product, 3)])
    }

    /// A matrix in the layout of MatMulNBits: rows of packed codes, with a scale and a zero for each block.
    fn blocks(&self, [codes, scales, zeros]: [&str; 3], shape: [usize; 2]) -> Result<Tensor, String> {
        let (bits, block) =
            (self.node.int("bits").unwrap_or(4) as usize, self.node.int("block_size").unwrap_or(128).max(1) as usize);
        let codes = Codes::packed(&self.stored(codes).ok_or("it is not stored")?, bits, shape)?;
        let zeros = match self.stored(zeros).filter(|zeros| zeros.data_type == dtype_code(DType::U8)) {
            Some(packed) => Codes::packed(&packed, bits, [shape[0], shape[1].div_ceil(block)])?.values,
            None => self.numbers(zeros, (1 << (bits - 1)) as f32)?,
        };
        codes.dequantize(&self.numbers(scales, 1.0)?, &zeros, 1, block)
    }

    fn product_of_blocks(&mut self) -> Known<String> {
        let ([x, codes, scales, zeros], node) = ([0, 1, 2, 3].map(|index| input(self.node, index)), self.node);
        let shape = ["N", "K"].map(|size| node.int(size).unwrap_or(0).max(0) as usize);
        let rows = self.weight([codes, scales], |own| own.blocks([codes, scales, zeros], shape))?;
        let weight = self.op("Transpose", &[&rows]);
        Ok(Some(self.op("MatMul", &[x, &weight])))
    }

    fn gather(&mut self) -> Known<String> {
        let ([codes, indices, scales, zeros], node) = ([0, 1, 2, 3].map(|index| input(self.node, index)), self.node);
        // Tied embeddings look up the rows of the last layer's blocks.
        let blocks = self.producer(codes).filter(|node| node.is("Reshape")).map(|node| input(node, 0));
        let codes = blocks.filter(|&name| self.stored(name).is_some_and(|own| own.dims.len() == 3)).unwrap_or(codes);
        let packed = self.stored(codes).and_then(|stored| stored.ty()).filter(|ty| ty.dtype == DType::U8);
        let table = match packed.as_ref().map(|ty| &ty.shape[..]) {
            Some(&[rows, ref row @ ..]) if row.len() == 1 + usize::from(blocks.is_some()) => {
                let shape = [rows, row.iter().product::<usize>() * 8 / node.int("bits").unwrap_or(4).max(1) as usize];
                Some(self.weight([codes, scales], |own| own.blocks([codes, scales, zeros], shape))?)
            }
            Some(_) => None,
            None => {
                let (axis, block) = (node.int("quantize_axis").unwrap_or(1), node.int("block_size").unwrap_or(128));
                self.dequantized([codes, scales, zeros], axis, block.max(1) as usize)?
            }
        };
        let axis = node.int("gather_axis").unwrap_or(0);
        Ok(table.map(|table| self.add(NodeProto::new("Gather", &[&table, indices], &[]).with("axis", axis))))
    }
}
