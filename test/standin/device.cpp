// A device whose memory is the host's. Each kernel relabels its tensors as the CPU's, and runs the CPU's kernel.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <set>

using namespace c10;
using at::Tensor;

// backend.py sets these.
extern "C" {
void (*on_transfer)(bool to_host, int64_t bytes) = nullptr;
bool lacks_float64 = false;
}

namespace {

const Device SIM(kPrivateUse1, 0), HOST(kCPU);
auto& default_generator = *new at::Generator;  // Never freed: Python may be gone by then.

// One device with one stream, on which all work is done at once.
struct Guard : impl::DeviceGuardImplInterface {
  Stream only() const { return Stream(Stream::DEFAULT, SIM); }
  DeviceType type() const override { return kPrivateUse1; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return SIM; }
  Device exchangeDevice(Device) const override { return SIM; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return only(); }
  Stream getDefaultStream(Device) const override { return only(); }
  Stream getNewStream(Device, int) const override { return only(); }
  Stream exchangeStream(Stream) const override { return only(); }
  void synchronizeStream(const Stream&) const override {}
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Memory : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = aligned_alloc(64, bytes / 64 * 64 + 64);
    return {data, data, free, SIM};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} memory;

struct Random : at::CPUGeneratorImpl {
  void label(Device device) { device_ = device; }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(DeviceIndex) const override {
    auto generator = at::make_generator<Random>();
    generator.get<Random>()->label(SIM);
    return generator;
  }
};

// A pointer on the device, which keeps the host's storage alive.
DataPtr holding(const Storage& host) {
  return {host.mutable_data(), new Storage(host), [](void* kept) { delete static_cast<Storage*>(kept); }, SIM};
}

Tensor relabelled(const Tensor& tensor, Storage storage, DispatchKey key) {
  auto result = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) result.unsafeGetTensorImpl()->set_wrapped_number(true);
  return result;
}

// One call of a kernel. It pairs what is on the device ("there") with its twin on the host ("here"), so aliases last.
struct Call {
  std::vector<std::pair<Storage, Storage>> storages;
  std::vector<std::pair<Tensor, Tensor>> tensors;
  std::vector<Random*> generators;
  bool has_host_operand = false;

  Storage host(const Storage& storage) {
    for (auto& [there, here] : storages)
      if (there.is_alias_of(storage)) return here;
    DataPtr data(storage.mutable_data(), HOST);
    Storage here(Storage::use_byte_size_t(), storage.nbytes(), std::move(data), GetCPUAllocator(), true);
    return storages.emplace_back(storage, here).second;
  }

  Storage device(const Storage& storage) {
    for (auto& [there, here] : storages)
      if (here.is_alias_of(storage)) return there;
    Storage there(Storage::use_byte_size_t(), storage.nbytes(), holding(storage), &memory, true);
    return storages.emplace_back(there, storage).first;
  }

  Tensor host(const Tensor& tensor, bool is_index = false) {
    if (!tensor.defined()) return tensor;
    if (tensor.is_privateuseone())
      return tensors.emplace_back(tensor, relabelled(tensor, host(tensor.storage()), DispatchKey::CPU)).second;
    has_host_operand |= tensor.dim() > 0 && !is_index;  // CUDA takes numbers and indices from the host too.
    return tensor;
  }

  Tensor device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [there, here] : tensors)
      if (here.is_same(tensor)) return there;
    TORCH_CHECK_TYPE(!lacks_float64 || tensor.scalar_type() != kDouble, "This device doesn't support float64.");
    return relabelled(tensor, device(tensor.storage()), DispatchKey::PrivateUse1);
  }

  void to_host(IValue& value, const Argument& argument) {
    if (value.isTensor()) {
      value = host(value.toTensor());
    } else if (value.isDevice()) {
      value = HOST;
    } else if (value.isStorage()) {
      value = host(value.toStorage());
    } else if (value.isNone() && argument.name() == "generator") {
      value = default_generator;
    } else if (value.isGenerator()) {
      TORCH_CHECK(value.toGenerator().device() == SIM, "Expected a 'sim' device type for generator but found 'cpu'");
      generators.push_back(value.toGenerator().get<Random>());
    } else if (value.isTensorList()) {
      List<Tensor> list;
      for (const Tensor& tensor : value.toTensorVector()) list.push_back(host(tensor));
      value = list;
    } else if (value.isOptionalTensorList()) {
      List<std::optional<Tensor>> list;
      for (auto& index : value.toOptionalTensorVector()) list.push_back(index ? host(*index, true) : index);
      value = list;
    }
  }

  void to_device(IValue& value) {
    if (value.isTensor()) {
      value = device(value.toTensor());
    } else if (value.isTensorList()) {
      List<Tensor> list;
      for (const Tensor& tensor : value.toTensorVector()) list.push_back(device(tensor));
      value = list;
    }
  }

  // A kernel may have grown, reshaped or replaced the memory of an argument.
  void write_back() {
    for (auto& [there, here] : storages) {
      if (there.data() == here.data()) continue;
      there.set_data_ptr_noswap(holding(here));
      there.set_nbytes(here.nbytes());
    }
    for (auto& [there, here] : tensors) {
      auto* target = there.unsafeGetTensorImpl();
      auto storage = device(here.storage());
      if (!storage.is_alias_of(there.storage())) target->set_storage_keep_dtype(storage);
      bool is_same_view = there.sizes() == here.sizes() && there.strides() == here.strides();
      if (!is_same_view || there.storage_offset() != here.storage_offset())
        target->set_sizes_and_strides(here.sizes(), here.strides(), here.storage_offset());
    }
  }
};

void run(const OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> may_mix{"aten::copy_", "aten::_ctc_loss", "aten::_ctc_loss_backward"};
  static const std::set<std::string> reads_a_value{
      "aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::bincount", "aten::masked_select"};
  const auto& schema = op.schema();
  const auto& name = schema.name();
  auto arguments = stack->end() - schema.arguments().size();

  bool is_copy = name == "aten::copy_", copies_to_host = is_copy && arguments[0].toTensor().is_cpu();
  if (on_transfer && is_copy && (copies_to_host || arguments[1].toTensor().is_cpu()))
    on_transfer(copies_to_host, arguments[1].toTensor().nbytes());
  if (on_transfer && reads_a_value.count(name)) on_transfer(true, 8);

  Call call;
  for (const auto& argument : schema.arguments()) call.to_host(*arguments++, argument);
  TORCH_CHECK(!call.has_host_operand || may_mix.count(name),
              "Expected all tensors to be on the same device, but found sim:0 and cpu in ", name);
  for (auto* generator : call.generators) generator->label(HOST);
  {
    impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  for (auto* generator : call.generators) generator->label(SIM);
  call.write_back();
  if (copies_to_host) return;
  for (auto value = stack->end() - schema.returns().size(); value != stack->end(); ++value) call.to_device(*value);
}

}  // namespace

extern "C" void use_generator(GeneratorImpl* generator) {
  default_generator = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

// The fallback alone would not do: torch prefers an operator's composite kernel to it.
extern "C" void run_on_host(const char* name) {
  static auto* aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  aten->impl(name, torch::CppFunction::makeFromBoxedFunction<&run>());
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  SetAllocator(kPrivateUse1, &memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run>());
}
