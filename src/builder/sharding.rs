//! Meshes, and the shardings of whole arrays.

use hlo_ir::sharding::{AxisRef, AxisSharding, DimSharding, MeshAxis, Placement};
use hlo_ir::{CustomCall, Op, ShapeError};

use super::{Builder, Value};

impl Builder {
    /// Makes this a module over whole arrays that runs on a mesh of devices, whose axes have these names and sizes. The
    /// compiler divides the work as [`Value::sharded`] asks. The number of partitions becomes that of the mesh's devices.
    ///
    /// ```
    /// use helio::{Buffer, Client, ElementType::F32, ExecuteOptions, builder::Builder};
    ///
    /// let b = Builder::new("total").with_mesh(&[("data", 2), ("model", 2)]);
    /// let x = b.parameter("x", F32, &[4, 2]).sharded(&[&["data"], &["model"]]);
    /// let executable = Client::cpu().interpret(b.build(x.reduce_sum(&[0]))?)?;
    /// let x = Buffer::from_slice(&[4, 2], &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0])?;
    /// let results = executable.execute(vec![x.into()], &ExecuteOptions::default())?;
    /// assert_eq!(results[0].as_slice::<f32>()?, [16.0, 20.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn with_mesh(mut self, axes: &[(&str, usize)]) -> Self {
        self.config.num_partitions = axes.iter().fold(1, |count, axis| axis.1.saturating_mul(count));
        self.mesh.axes = axes.iter().map(|&(name, size)| MeshAxis { name: name.into(), size }).collect();
        self
    }
}

/// # Shardings
impl Value<'_> {
    /// The same array, with each dimension divided along the named axes of the [mesh](Builder::with_mesh), from major to
    /// minor. It is replicated along the other axes. Arrays without such a constraint follow their neighbours.
    #[track_caller]
    pub fn sharded(self, axes: &[&[&str]]) -> Self {
        let (builder, shape, names) = (self.builder, self.array(), axes.concat());
        let is_unknown = |name: &str| builder.mesh.axes.iter().filter(|axis| *axis.name == *name).count() != 1;
        if axes.len() != shape.rank() {
            return builder.fail(format!("there are axes for {} dimensions of {shape}", axes.len()));
        } else if let Some(name) = names.iter().find(|name| is_unknown(name)) {
            return builder.fail(format!("the mesh must have exactly one axis {name:?}"));
        } else if let Some(at) = (0..names.len()).find(|&at| names[..at].contains(&names[at])) {
            return builder.fail(format!("the axis {:?} is used twice", names[at]));
        }
        let dimension = |names: &&[&str]| {
            let axes = names.iter().map(|&name| AxisRef { name: name.into(), sub_axis: None }).collect();
            DimSharding { axes, ..DimSharding::default() }
        };
        let sharding = AxisSharding { dimensions: axes.iter().map(dimension).collect(), ..AxisSharding::default() };
        let constrain = |ir: &mut hlo_ir::ModuleBuilder| -> Result<_, ShapeError> {
            let call = CustomCall { target: "Sharding".into(), ..CustomCall::default() };
            let id = ir.add(Op::CustomCall(call.into()), &[builder.id(self)?], Some(shape.into()))?;
            if let Some(annotations) = ir.annotations_mut(id) {
                annotations.sharding = Some(Box::new(Placement::Named(builder.mesh.clone(), sharding).into()));
            }
            Ok(id)
        };
        builder.value(builder.step(constrain))
    }
}
