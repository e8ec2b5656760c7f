//! A tiny framework trains a classifier of three interleaved spirals: `cargo run --release --example train`.
//!
//! A whole step, with its gradients and its update, is one executable. The weights are donated to it.

mod autodiff;

use std::f32::consts::TAU;

use anyhow::{Result, ensure};
use fastrand::Rng;
use helio::ElementType::{F32, S32};
use helio::builder::{Builder, Value};
use helio::{Argument, ArrayShape, Buffer, Client, CompileOptions, ExecuteOptions, Module};

use crate::autodiff::{Tape, Tensor};

const CLASSES: usize = 3;
const WIDTHS: [usize; 4] = [2, 32, 32, CLASSES];
const BATCH: usize = 128;
const STEPS: usize = 1000;
const LEARNING_RATE: f64 = 0.05;
const MOMENTUM: f64 = 0.9;
const TEST_POINTS: usize = 3000;
const MIN_ACCURACY: f32 = 0.98;

fn main() -> Result<()> {
    let (client, options, mut random) = (Client::cpu(), ExecuteOptions::default(), Rng::with_seed(1));
    let weights = initial_weights(&mut random)?;
    let shapes: Vec<_> = weights.iter().map(|weight| weight.shape().clone()).collect();
    let step = client.compile(step_module(&shapes)?, &CompileOptions::default())?;
    let test = client.compile(accuracy_module(&shapes)?, &CompileOptions::default())?;

    let mut state = weights;
    for shape in &shapes {
        state.push(Buffer::zeroed(shape.clone())?);
    }
    for number in 0..STEPS {
        let batch = spirals(BATCH, &mut random)?;
        state = step.execute(batch.into_iter().chain(state).map(Argument::Donated).collect(), &options)?;
        let loss = state.remove(0);
        if number % 200 == 0 {
            println!("step {number}: loss {:.3}", loss.as_slice::<f32>()?[0]);
        }
    }

    let unseen = spirals(TEST_POINTS, &mut random)?;
    let arguments = unseen.iter().chain(&state[..shapes.len()]).map(Argument::Borrowed).collect();
    let accuracy = test.execute(arguments, &options)?[0].as_slice::<f32>()?[0];
    println!("accuracy on {TEST_POINTS} unseen points: {:.1}%", 100.0 * accuracy);
    ensure!(accuracy >= MIN_ACCURACY, "the accuracy should be at least {}%", 100.0 * MIN_ACCURACY);
    Ok(())
}

/// Takes points, labels, the weights and their velocities. Returns the loss, and the new weights and velocities.
fn step_module(shapes: &[ArrayShape]) -> Result<Module> {
    let b = Builder::new("train_step");
    let (points, labels) = (b.parameter("points", F32, &[BATCH, 2]), b.parameter("labels", S32, &[BATCH, 1]));
    let (weights, velocities) = (parameters(&b, "weight", shapes), parameters(&b, "velocity", shapes));

    let tape = Tape::default();
    let inputs: Vec<_> = weights.iter().map(|&weight| tape.input(weight)).collect();
    let logits = network(tape.input(points), &inputs);
    // Subtracting the greatest logit keeps `exp` finite, and changes neither the loss nor its gradient.
    let logits = logits - tape.input(logits.value.reduce_max_keepdims(&[1]));
    let is_label = tape.input(b.iota(S32, &[CLASSES], 0).eq(labels).convert(F32));
    let loss = (is_label * (logits.exp().sum(&[1])?.log() - logits)).sum(&[0, 1])?.scale(1.0 / BATCH as f64);

    let (mut results, mut new_velocities) = (vec![loss.value], Vec::new());
    for ((weight, velocity), gradient) in weights.into_iter().zip(velocities).zip(tape.gradients(loss, &inputs)?) {
        let new_velocity = velocity * MOMENTUM + gradient;
        let new_weight = weight - new_velocity * LEARNING_RATE;
        b.donate(weight, new_weight);
        b.donate(velocity, new_velocity);
        results.push(new_weight);
        new_velocities.push(new_velocity);
    }
    results.extend(new_velocities);
    Ok(b.build(results)?)
}

/// Takes points, labels and the weights. Returns the share of the points that get their label.
fn accuracy_module(shapes: &[ArrayShape]) -> Result<Module> {
    let b = Builder::new("accuracy");
    let points = b.parameter("points", F32, &[TEST_POINTS, 2]);
    let labels = b.parameter("labels", S32, &[TEST_POINTS, 1]).reshape(&[TEST_POINTS]);
    let tape = Tape::default();
    let weights: Vec<_> = parameters(&b, "weight", shapes).into_iter().map(|weight| tape.input(weight)).collect();
    let predicted = network(tape.input(points), &weights).value.argmax(1);
    Ok(b.build(predicted.eq(labels).select(1.0, 0.0).mean(&[0]))?)
}

/// `weights` holds each layer's matrix and bias.
fn network<'t, 'b>(mut x: Tensor<'t, 'b>, weights: &[Tensor<'t, 'b>]) -> Tensor<'t, 'b> {
    for (number, layer) in weights.chunks(2).enumerate() {
        let input = if number == 0 { x } else { x.tanh() };
        x = input.matmul(layer[0]) + layer[1];
    }
    x
}

fn parameters<'b>(b: &'b Builder, name: &str, shapes: &[ArrayShape]) -> Vec<Value<'b>> {
    shapes.iter().map(|shape| b.parameter(name, shape.element_type(), shape.dims())).collect()
}

fn initial_weights(random: &mut Rng) -> Result<Vec<Buffer>> {
    let mut weights = Vec::new();
    for dims in WIDTHS.windows(2) {
        let limit = (6.0 / dims[0] as f32).sqrt();
        let matrix: Vec<f32> = (0..dims[0] * dims[1]).map(|_| limit * (2.0 * random.f32() - 1.0)).collect();
        weights.extend([Buffer::from_slice(dims, &matrix)?, Buffer::zeroed(ArrayShape::new(F32, &dims[1..]))?]);
    }
    Ok(weights)
}

/// Points, and the spirals that they lie on.
fn spirals(count: usize, random: &mut Rng) -> Result<[Buffer; 2]> {
    let (mut points, mut labels) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let (label, radius) = (random.usize(..CLASSES), 0.1 + 0.9 * random.f32());
        let angle = TAU * (label as f32 / CLASSES as f32 + radius + 0.15 * random.f32());
        points.extend([radius * angle.cos(), radius * angle.sin()]);
        labels.push(label as i32);
    }
    Ok([Buffer::from_slice(&[count, 2], &points)?, Buffer::from_slice(&[count, 1], &labels)?])
}
