"builtin.module"() ({
  "func.func"() <{function_type = () -> tensor<4xi32>, sym_name = "main"}> ({
    %0 = "stablehlo.constant"() <{value = dense_resource<weights> : tensor<4xi32>}> : () -> tensor<4xi32> loc(#loc2)
    "func.return"(%0) : (tensor<4xi32>) -> () loc(#loc3)
  }) : () -> () loc(#loc1)
}) : () -> () loc(#loc)
#loc = loc("-":0:0)
#loc1 = loc("-":1:1)
#loc2 = loc("-":2:8)
#loc3 = loc("-":3:3)

{-#
  dialect_resources: {
    builtin: {
      weights: "0x4000000001000000020000000300000004000000"
    }
  }
#-}
