func.func @main() -> tensor<4xi32> {
  %0 = stablehlo.constant dense_resource<weights> : tensor<4xi32>
  return %0 : tensor<4xi32>
}

{-#
  dialect_resources: {
    builtin: {
      weights: "0x4000000001000000020000000300000004000000"
    }
  }
#-}
