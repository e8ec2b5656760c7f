// Handlers for test_ffi.py, written against jaxlib's header as a user's would be.

#include <memory>
#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

using Floats = ffi::Buffer<ffi::F32>;
using FloatResult = ffi::ResultBuffer<ffi::F32>;

static ffi::Error Affine(Floats x, FloatResult y, float scale, ffi::Span<const int16_t> offsets, std::string_view name,
                         ffi::Dictionary more) {
  if (name != "ok") return ffi::Error::InvalidArgument("the name is " + std::string(name));
  const bool negates = *more.get<bool>("negates");
  for (size_t i = 0; i < x.element_count(); ++i) {
    y->typed_data()[i] = (negates ? -scale : scale) * x.typed_data()[i] + offsets[i % offsets.size()];
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(affine, Affine,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Ret<Floats>()
                                  .Attr<float>("scale")
                                  .Attr<ffi::Span<const int16_t>>("offsets")
                                  .Attr<std::string_view>("name")
                                  .Attr<ffi::Dictionary>("more"));

struct Counter {
  static inline ffi::TypeId id = {};
  static inline int alive = 0;
  int next;
  explicit Counter(int first) : next(first) { ++alive; }
  ~Counter() { --alive; }
};

static ffi::TypeInfo counter_info = ffi::MakeTypeInfo<Counter>();

extern "C" void* counter_type_id() { return &Counter::id; }
extern "C" void* counter_type_info() { return &counter_info; }
extern "C" int counters_alive() { return Counter::alive; }

static ffi::ErrorOr<std::unique_ptr<Counter>> NewCounter(int32_t first) { return std::make_unique<Counter>(first); }

static ffi::Error Count(Counter* counter, int32_t device, ffi::Token, ffi::Result<ffi::Token>,
                        ffi::ResultBuffer<ffi::S32> y) {
  y->typed_data()[0] = 100 * device + counter->next++;
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(new_counter, NewCounter, ffi::Ffi::BindInstantiate().Attr<int32_t>("first"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(count, Count,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::State<Counter>>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .Arg<ffi::Token>()
                                  .Ret<ffi::Token>()
                                  .Ret<ffi::Buffer<ffi::S32>>());

static ffi::Future DoubleLater(ffi::ThreadPool pool, Floats x, FloatResult y) {
  ffi::Promise promise;
  ffi::Future future(promise);
  pool.Schedule([x, y = *y, promise = std::move(promise)]() mutable {
    if (x.typed_data()[0] < 0) return promise.SetError(ffi::Error::Internal("negative"));
    for (size_t i = 0; i < x.element_count(); ++i) y.typed_data()[i] = 2 * x.typed_data()[i];
    promise.SetAvailable();
  });
  return future;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(double_later, DoubleLater,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Ret<Floats>());
