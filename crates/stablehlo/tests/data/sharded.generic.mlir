#loc3 = loc("-":3:19)
#loc7 = loc("-":7:128)
#loc9 = loc("-":9:12)
#loc10 = loc("-":9:29)
"builtin.module"() <{sym_name = "sharded"}> ({
  "sdy.mesh"() <{mesh = #sdy.mesh<["x"=4, "y"=2]>, sym_name = "mesh"}> : () -> () loc(#loc1)
  "func.func"() <{arg_attrs = [{sdy.sharding = #sdy.sharding<@mesh, [{"x":(1)2}, {?}p1], replicated={"y"}>}], function_type = (tensor<8x8xf32>) -> tensor<8x8xf32>, res_attrs = [{sdy.sharding = #sdy.sharding<@mesh, [{}, {"y"}]>}], sym_name = "main"}> ({
  ^bb0(%arg0: tensor<8x8xf32> loc("-":3:19)):
    %0 = "stablehlo.negate"(%arg0) {sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"x"}, {}]>]>} : (tensor<8x8xf32>) -> tensor<8x8xf32> loc(#loc4)
    %1 = "sdy.sharding_constraint"(%0) <{sharding = #sdy.sharding<@mesh, [{"y", "x"}, {}]>}> : (tensor<8x8xf32>) -> tensor<8x8xf32> loc(#loc5)
    %2 = "sdy.manual_computation"(%1) <{in_shardings = #sdy.sharding_per_value<[<@mesh, [{}, {}]>]>, manual_axes = #sdy<manual_axes{"x", "y"}>, out_shardings = #sdy.sharding_per_value<[<@mesh, [{}, {}]>]>}> ({
    ^bb0(%arg1: tensor<8x8xf32> loc("-":7:128)):
      %3 = "stablehlo.all_reduce"(%arg1) <{channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, replica_groups = #stablehlo.replica_group_mesh_axes<mesh = @mesh, axes = [#stablehlo.axis_ref<name = "y">, #stablehlo.axis_ref<name = "x", sub_axis_info = (1)2>]>, use_global_device_ids}> ({
      ^bb0(%arg2: tensor<f32> loc("-":9:12), %arg3: tensor<f32> loc("-":9:29)):
        %4 = "stablehlo.add"(%arg2, %arg3) : (tensor<f32>, tensor<f32>) -> tensor<f32> loc(#loc11)
        "stablehlo.return"(%4) : (tensor<f32>) -> () loc(#loc12)
      }) : (tensor<8x8xf32>) -> tensor<8x8xf32> loc(#loc8)
      "sdy.return"(%3) : (tensor<8x8xf32>) -> () loc(#loc13)
    }) : (tensor<8x8xf32>) -> tensor<8x8xf32> loc(#loc6)
    "func.return"(%2) : (tensor<8x8xf32>) -> () loc(#loc14)
  }) : () -> () loc(#loc2)
}) {mhlo.num_partitions = 8 : i32} : () -> () loc(#loc)
#loc = loc("-":1:1)
#loc1 = loc("-":2:3)
#loc2 = loc("-":3:3)
#loc4 = loc("-":5:10)
#loc5 = loc("-":6:10)
#loc6 = loc("-":7:10)
#loc8 = loc("-":8:12)
#loc11 = loc("-":10:14)
#loc12 = loc("-":11:9)
#loc13 = loc("-":13:7)
#loc14 = loc("-":15:5)
