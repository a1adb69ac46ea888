// An accelerator made of host memory. Like a real one, it refuses to mix with CPU tensors, draws from a generator of
// its own, and knows which memory is pinned.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_native_batch_norm_legit.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <mutex>
#include <random>
#include <set>

namespace {
constexpr auto KIND = c10::DeviceType::PrivateUse1;
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes ? malloc(bytes) : nullptr;
    return {data, data, &free, c10::Device(KIND, 0)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} memory;
REGISTER_ALLOCATOR(KIND, &memory);

// Never destroyed: tensors may be freed while the process exits.
auto& pinned_lock = *new std::mutex;
auto& pinned_blocks = *new std::set<const void*>;

struct PinnedMemory final : c10::Allocator {
  static void release(void* data) {
    std::lock_guard guard(pinned_lock);
    pinned_blocks.erase(data);
    free(data);
  }
  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard guard(pinned_lock);
    void* data = malloc(bytes);
    pinned_blocks.insert(data);
    return {data, data, &release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} pinned_memory;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return KIND; }
  c10::Device getDevice() const override { return {KIND, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, getDevice()); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard guard(pinned_lock);
    return pinned_blocks.count(data);
  }
};
const bool hooked = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

using Dtype = std::optional<c10::ScalarType>;
using Layout = std::optional<c10::Layout>;
using Device = std::optional<c10::Device>;

at::Tensor empty(at::IntArrayRef size, Dtype dtype, Layout, Device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(size, &memory, KEYS, c10::dtype_or_default(dtype), format);
}
at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Dtype dtype, Layout, Device, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS, c10::dtype_or_default(dtype));
}
at::Tensor as_host(const at::Tensor& t) {
  return t.is_cpu() ? t : at::from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(c10::kCPU));
}
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool) {
  if (to.numel()) as_host(to).copy_(as_host(from));
  return to;
}
const at::Tensor& reallocate(const at::Tensor& t, at::IntArrayRef size, std::optional<c10::MemoryFormat>) {
  if (t.sizes() != size) t.set_data(empty(size, t.scalar_type(), {}, {}, {}, {}));
  return t;
}
at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, reallocate(to, from.sizes(), {}), false);
}
at::Tensor as_strided(const at::Tensor& t, at::IntArrayRef size, at::IntArrayRef stride, std::optional<int64_t> offset) {
  return at::native::as_strided_tensorimpl(t, size, stride, offset);
}
at::Tensor view(const at::Tensor& t, at::IntArrayRef size) { return at::native::view(t, size); }
at::Tensor reshape_alias(const at::Tensor& t, at::IntArrayRef size, at::IntArrayRef stride) {
  return at::native::_reshape_alias(t, size, stride);
}

at::Tensor& set_part(at::Tensor& t, c10::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  t.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return t;
}
at::Tensor& set_whole(at::Tensor& t, c10::Storage storage) {
  return set_part(t, storage, 0, {int64_t(storage.nbytes() / t.itemsize())}, {1});
}

// The usual operator does not declare that it writes the running statistics, so the fallback would not copy them back.
using Maybe = const std::optional<at::Tensor>&;
std::tuple<at::Tensor, at::Tensor, at::Tensor> normalize(
    const at::Tensor& x, Maybe weight, Maybe bias, Maybe mean, Maybe variance, bool training, double momentum, double eps) {
  if (!mean || !mean->defined()) return at::_native_batch_norm_legit(x, weight, bias, training, momentum, eps);
  at::Tensor running_mean = *mean, running_variance = *variance;
  return at::_native_batch_norm_legit(x, weight, bias, running_mean, running_variance, training, momentum, eps);
}

at::Generator own_generator() {
  static auto generator = at::detail::createCPUGenerator(std::random_device()());  // so that a missed seed shows
  return generator;
}
void swap_generators() {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  at::Tensor state = host.get_state();
  host.set_state(own_generator().get_state());
  own_generator().set_state(state);
}

void on_the_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const auto& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    std::vector<at::Tensor> tensors;
    if (value.isTensor()) tensors = {value.toTensor()};
    if (value.isTensorList()) tensors = value.toTensorVector();
    for (const auto& t : tensors)
      TORCH_CHECK(!t.defined() || !t.is_cpu() || t.dim() == 0, op.schema().name(), " got tensors on two devices");
  }
  bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (draws) swap_generators();
  at::native::cpu_fallback(op, stack);
  if (draws) swap_generators();
}

TORCH_LIBRARY(simulated, m) { m.def("generator", own_generator); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("resize_", reallocate);
  m.impl("as_strided", as_strided);
  m.impl("view", view);
  m.impl("native_batch_norm", normalize);
  m.impl("set_.source_Storage", set_whole);
  m.impl("set_.source_Storage_storage_offset", set_part);
  m.impl("_reshape_alias", reshape_alias);
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_host>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
}  // namespace
