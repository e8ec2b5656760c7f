// One use of nearly every custom syntax. scripts/make_stablehlo_fixtures.py writes the other forms from this.
!vector = tensor<4xf32>
#inner = loc("model.py":7:3 to :19)
module @ops attributes {mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: !vector {tf.aliasing_output = 0 : i32} loc("x"), %m: tensor<2x4xf32> {jax.buffer_donor = true} loc("m"), %i: tensor<i32> loc("i"))
      -> (!vector {jax.result_info = "result['sum']"}, tensor<2x4xf32>, tensor<2xf32>, tuple<tensor<2x2xf32>, tensor<1x2x1xf32>>) {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %splat = stablehlo.constant dense<0x7F800000> : !vector
    %hex = stablehlo.constant dense<"0x0000803F000000400000404000008040"> : !vector
    %flags = stablehlo.constant dense<[true, false, true, true, false, false, false, false, true, true]> : tensor<10xi1>
    %nibbles = stablehlo.constant dense<[[1, -2], [7, -8]]> : tensor<2x2xi4>
    %turn = stablehlo.constant dense<(0.0, -1.5)> : tensor<complex<f32>>
    %tiny = stablehlo.constant dense<[0.5, 448.0]> : tensor<2xf8E4M3FN>
    %nothing = stablehlo.constant dense<> : tensor<0x3xui16>
    %sum = stablehlo.add %x, %hex : !vector loc("jit(f)/add"(callsite("f"(#inner) at callsite("g"("main.py":2:1) at "main.py":9:1))))
    %less = stablehlo.compare LT, %x, %splat, TOTALORDER : (!vector, !vector) -> tensor<4xi1>
    %chosen = stablehlo.select %less, %sum, %x : tensor<4xi1>, !vector
    %rounded = stablehlo.reduce_precision %chosen, format = e5m10 : !vector
    %z = stablehlo.complex %x, %rounded : tensor<4xcomplex<f32>>
    %spectrum = stablehlo.fft %z, type = FFT, length = [4] : (tensor<4xcomplex<f32>>) -> tensor<4xcomplex<f32>>
    %iota = stablehlo.iota dim = 0 : tensor<2x1xi32>
    %row = stablehlo.slice %m [0:1, 0:4:2] : (tensor<2x4xf32>) -> tensor<1x2xf32>
    %grown = stablehlo.broadcast_in_dim %row, dims = [0, 1] : (tensor<1x2xf32>) -> tensor<2x2xf32>
    %padded = stablehlo.pad %grown, %zero, low = [0, 1], high = [0, 0], interior = [0, 1] : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x4xf32>
    %window = stablehlo.dynamic_slice %x, %i, sizes = [2] : (!vector, tensor<i32>) -> tensor<2xf32>
    %joined = stablehlo.concatenate %window, %window, dim = 0 : (tensor<2xf32>, tensor<2xf32>) -> !vector
    %flipped = stablehlo.transpose %m, dims = [1, 0] : (tensor<2x4xf32>) -> tensor<4x2xf32>
    %product = stablehlo.dot_general %m, %flipped, contracting_dims = [1] x [0], precision = [HIGHEST, DEFAULT] : (tensor<2x4xf32>, tensor<4x2xf32>) -> tensor<2x2xf32>
    %image = stablehlo.reshape %x : (!vector) -> tensor<1x4x1xf32>
    %kernel = stablehlo.reshape %window : (tensor<2xf32>) -> tensor<2x1x1xf32>
    %convolved = stablehlo.convolution(%image, %kernel) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [2], pad = [[1, 0]], reverse = [true]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x4x1xf32>, tensor<2x1x1xf32>) -> tensor<1x2x1xf32>
    %totals = stablehlo.reduce(%padded init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<2x4xf32>, tensor<f32>) -> tensor<2xf32>
    %pair:2 = stablehlo.reduce(%x init: %zero), (%joined init: %zero) across dimensions = [0] : (!vector, !vector, tensor<f32>, tensor<f32>) -> (tensor<f32>, tensor<f32>)
     reducer(%a: tensor<f32>, %c: tensor<f32>) (%b: tensor<f32>, %d: tensor<f32>) {
      %0 = stablehlo.maximum %a, %c : tensor<f32>
      %1 = stablehlo.minimum %b, %d : tensor<f32>
      stablehlo.return %0, %1 : tensor<f32>, tensor<f32>
    }
    %picked = "stablehlo.gather"(%m, %iota) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 4>}> : (tensor<2x4xf32>, tensor<2x1xi32>) -> tensor<2x4xf32>
    %scattered = "stablehlo.scatter"(%padded, %iota, %picked) <{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>, unique_indices = true}> ({
    ^bb0(%old: tensor<f32>, %new: tensor<f32>):
      stablehlo.return %new : tensor<f32>
    }) : (tensor<2x4xf32>, tensor<2x1xi32>, tensor<2x4xf32>) -> tensor<2x4xf32>
    %loop:2 = stablehlo.while(%count = %i, %state = %rounded) : tensor<i32>, !vector
    cond {
      %limit = stablehlo.constant dense<3> : tensor<i32>
      %more = stablehlo.compare LT, %count, %limit : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %more : tensor<i1>
    } do {
      %one = stablehlo.constant dense<1> : tensor<i32>
      %next = stablehlo.add %count, %one : tensor<i32>
      %scaled = func.call @scale(%state, %hex) : (!vector, !vector) -> !vector
      stablehlo.return %next, %scaled : tensor<i32>, !vector
    }
    %branch = "stablehlo.case"(%i) ({
      stablehlo.return %loop#1 : !vector
    }, {
      %erf = stablehlo.composite "chlo.erf" %x {decomposition = @never_converted, version = 1 : i32} : (!vector) -> !vector
      stablehlo.return %erf : !vector
    }) : (tensor<i32>) -> !vector
    %held = stablehlo.optimization_barrier %totals : tensor<2xf32>
    %called = stablehlo.custom_call @user(%product) {api_version = 4 : i32, backend_config = {mode = 76 : ui8, name = "a\22b", scale = 0.5 : f32, taps = array<i64: 1, -2>}, operand_layouts = [dense<[0, 1]> : tensor<2xindex>], result_layouts = [dense<[0, 1]> : tensor<2xindex>], output_operand_aliases = [#stablehlo.output_operand_alias<output_tuple_indices = [], operand_index = 0, operand_tuple_indices = []>]} : (tensor<2x2xf32>) -> tensor<2x2xf32>
    %both = stablehlo.tuple %called, %convolved : tuple<tensor<2x2xf32>, tensor<1x2x1xf32>>
    %first = stablehlo.get_tuple_element %both[0] : (tuple<tensor<2x2xf32>, tensor<1x2x1xf32>>) -> tensor<2x2xf32>
    return %branch, %scattered, %held, %both : !vector, tensor<2x4xf32>, tensor<2xf32>, tuple<tensor<2x2xf32>, tensor<1x2x1xf32>>
  }
  func.func private @scale(%v: !vector, %by: !vector) -> !vector {
    %0 = stablehlo.multiply %v, %by : !vector
    return %0 : !vector
  }
  func.func private @never_converted(%v: !vector) -> !vector {
    %0 = stablehlo.custom_call @decomposition(%v) : (!vector) -> !vector
    return %0 : !vector
  }
}
