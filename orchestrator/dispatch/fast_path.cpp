// Caches the Python router's decisions, so that a later call with the same layout never enters Python.
//
// In a model, a detour through Python costs about 30 microseconds a call, which is more than most kernels gain. This
// kernel takes the operator's place in the dispatcher. It sends a call whose key it knows to eager or to a launch plan,
// and passes any other to the router. It decides nothing: its key holds every fact that eligibility.py reads, and a
// call that it can make no key for stays eager.
//
// building.py compiles it with -fno-access-control, for `attach`. fast_path.py calls the C functions at the end.

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <atomic>
#include <mutex>

// Its header declares every operator, and would double the time to build.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType);
}

namespace {

// These mirror cuda.h, so that building needs no CUDA toolkit.
struct LaunchAttribute {
  int id;
  alignas(8) int value;
  char rest_of_value[60];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};
struct alignas(128) TensorMap {
  uint64_t words[16];
};
constexpr int kProgrammaticStreamSerialization = 6, kPromoteTo128Bytes = 2;
constexpr uint64_t kBitToRepair = 1 << 21;

struct Driver {
  int (*launch)(const LaunchConfig*, void* function, void** parameters, void** extra);
  int (*encode)(TensorMap*, int dtype, uint32_t rank, uint64_t address, const uint64_t* shape, const uint64_t* strides,
                const uint32_t* box, const uint32_t* steps, int interleave, int swizzle, int promotion, int fill);
  int (*get_context)(void**);
  int (*set_context)(void*);
  int (*current_stream)(int device, void**);
} driver;

// A tensor at launch: an argument, an item of a list argument, or an allocation. What does not apply is -1.
struct Source {
  int argument, item, allocation;
  bool exists() const { return argument >= 0 || allocation >= 0; }
};
struct Parameter {
  Source source;
  uint64_t bits;  // The value, or for a pointer its offset in bytes.
};
// A pointer that reaches the kernel inside a tensor map. The fields are as in driver_launch.py.
struct Mapping {
  size_t parameter;
  int dtype, swizzle;
  bool needs_repair;
  std::vector<uint64_t> shape, strides;
  std::vector<uint32_t> box;
};
struct Allocation {
  std::vector<int64_t> shape, strides;
  c10::ScalarType dtype;
};
struct Launch {
  void* function;
  LaunchConfig config;
  bool overlaps;
  std::vector<Parameter> parameters;
  std::vector<Mapping> mappings;
};

// Where the calls with some keys go. Without results, that is eager.
struct Route {
  c10::Device device{c10::kCPU};
  void* context = nullptr;
  std::vector<Allocation> allocations;
  std::vector<Launch> launches;
  std::vector<Source> results;
  std::atomic<int64_t> calls{0};
};

struct KeyHash : std::hash<std::string_view> {
  using is_transparent = void;
};

// One router's decisions.
struct Cache {
  c10::OperatorHandle op;
  std::vector<int64_t> ordinary_key_sets, written;  // The second holds the positions of arguments.
  bool has_no_derivative;
  size_t max_keys;
  std::unordered_map<std::string, Route*, KeyHash, std::equal_to<>> by_key;  // Null is for the router to handle.
  std::vector<std::unique_ptr<Route>> routes;
  Route without_key, overflow;
};

// What a call needs. It is shared, so that a call in flight keeps it when the block ends.
struct Attachment {
  c10::KernelFunction eager, router;
  std::optional<c10::OperatorHandle> router_op;
  std::shared_ptr<Cache> cache;  // Null once detached.
};

// What Python holds.
struct FastPath {
  std::shared_ptr<Cache> cache;
  std::optional<c10::RegistrationHandleRAII> registration;
  c10::DispatchKey device_key;
};

std::mutex lock;  // For `attachments`, and the containers of each cache.
// By device type and operator. It is never freed, since other threads may call operators as the process exits.
auto* const attachments = new std::unordered_map<c10::OperatorHandle, std::shared_ptr<const Attachment>>[2];
const int locked_over_fork = pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });

thread_local bool paused = false;
thread_local std::string_view new_key;  // Of the call that this thread has in the router, if it is not known yet.

class Key {
 public:
  explicit Key(const Cache& cache) : cache_(cache) {}

  // It gives false for a call that it cannot tell from others.
  bool build(c10::DeviceType device, c10::ArrayRef<c10::IValue> arguments) {
    const auto& context = at::globalContext();
    const auto local = c10::impl::tls_local_dispatch_key_set();
    const auto autocast = device == c10::kCUDA ? c10::DispatchKey::AutocastCUDA : c10::DispatchKey::AutocastCPU;
    append(int64_t(local.included_.raw_repr() & ~local.excluded_.raw_repr() & ~c10::default_included_set.raw_repr()));
    append(c10::get_default_dtype_as_scalartype());
    append(context.deterministicAlgorithms() || context.deterministicCuDNN());
    append(context.userEnabledCuDNN());
    append(local.excluded_.has(autocast) ? c10::ScalarType::Undefined : at::autocast::get_autocast_dtype(device));
    append(c10::InferenceMode::is_enabled());
    for (size_t at = 0; at < arguments.size(); at++) {
      is_written_ = std::ranges::find(cache_.written, int64_t(at)) != cache_.written.end();
      if (!append_value(arguments[at])) return false;
    }
    // Asking for the current GPU would start CUDA in a process that has not used it.
    if (any_on_gpu_) append(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index());
    append(writes_shared_memory());
    return true;
  }

  std::string_view view() const { return {bytes_.data(), bytes_.size()}; }

 private:
  struct Extent {
    uintptr_t start, end;
    bool is_written;
  };

  void append_bytes(const void* data, size_t size) {
    bytes_.append(static_cast<const char*>(data), static_cast<const char*>(data) + size);
  }

  template <typename T>
  void append(const T& value) {
    append_bytes(&value, sizeof value);
  }

  bool append_value(const c10::IValue& value) {
    append(char(value.tag));
    if (value.isTensor()) return append_tensor(value.toTensor());
    if (value.isInt()) {
      append(value.toInt());
    } else if (value.isDouble()) {
      append(value.toDouble());
    } else if (value.isComplexDouble()) {
      append(value.toComplexDouble());
    } else if (value.isBool()) {
      append(value.toBool());
    } else if (value.isDevice()) {
      append(value.toDevice().type());
      append(value.toDevice().index());
    } else if (value.isString()) {
      append(value.toStringRef().size());
      append_bytes(value.toStringRef().data(), value.toStringRef().size());
    } else if (value.isList()) {
      append(value.toListRef().size());
      return std::ranges::all_of(value.toListRef(), [&](const auto& item) { return append_value(item); });
    } else if (!value.isNone()) {
      return false;
    }
    return true;
  }

  bool append_tensor(const at::Tensor& tensor) {
    append(tensor.defined());
    if (!tensor.defined()) return true;
    const auto& ordinary = cache_.ordinary_key_sets;
    if (std::ranges::find(ordinary, int64_t(tensor.key_set().raw_repr())) == ordinary.end()) return false;
    const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    const bool is_differentiated = cache_.has_no_derivative &&
        ((tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined());
    const char facts[] = {char(tensor.scalar_type()), char(tensor.get_device()), char(address % 16),
                          char(sizes.size()),         is_number,                 is_differentiated};
    append(facts);
    append_bytes(sizes.data(), sizes.size() * sizeof(int64_t));
    append_bytes(strides.data(), strides.size() * sizeof(int64_t));
    if (is_number) append_bytes(tensor.const_data_ptr(), tensor.itemsize());
    any_on_gpu_ |= tensor.is_cuda();
    if (!cache_.written.empty() && tensor.numel()) {
      int64_t span = 1;
      for (size_t at = 0; at < sizes.size(); at++) span += (sizes[at] - 1) * strides[at];
      extents_.push_back({address, address + span * tensor.itemsize(), is_written_});
    }
    return true;
  }

  bool writes_shared_memory() const {
    for (const auto& one : extents_) {
      for (const auto& other : extents_) {
        if (one.is_written && &one != &other && one.start < other.end && other.start < one.end) return true;
      }
    }
    return false;
  }

  const Cache& cache_;
  c10::SmallVector<char, 1024> bytes_;
  c10::SmallVector<Extent, 8> extents_;
  bool is_written_ = false, any_on_gpu_ = false;
};

void run_plan(const Route& route, c10::Stack& stack, size_t argument_count) {
  const auto arguments = stack.end() - argument_count;
  c10::SmallVector<at::Tensor, 8> made;
  for (const auto& one : route.allocations) {
    made.push_back(at::_ops::empty_strided::redispatch(
        c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::fromIntArrayRefUnchecked(one.shape),
        c10::fromIntArrayRefUnchecked(one.strides), one.dtype, c10::kStrided, route.device, false));
  }
  const auto tensor_of = [&](const Source& source) -> const at::Tensor& {
    if (source.allocation >= 0) return made[source.allocation];
    const auto& argument = arguments[source.argument];
    return (source.item < 0 ? argument : argument.toListRef()[source.item]).toTensor();
  };

  void *stream = nullptr, *context = nullptr;
  TORCH_CHECK(!driver.current_stream(route.device.index(), &stream), "apply could not find the current stream");
  driver.get_context(&context);
  if (!context) driver.set_context(route.context);  // A new thread has none until it first calls CUDA's runtime.
  for (const auto& launch : route.launches) {
    if (!launch.config.grid[0] || !launch.config.grid[1] || !launch.config.grid[2]) continue;
    c10::SmallVector<uint64_t, 64> values;
    c10::SmallVector<void*, 64> addresses;
    for (const auto& [source, bits] : launch.parameters) {
      values.push_back(bits + (source.exists() ? reinterpret_cast<uintptr_t>(tensor_of(source).data_ptr()) : 0));
    }
    for (auto& value : values) addresses.push_back(&value);
    std::vector<TensorMap> maps(launch.mappings.size());
    for (size_t at = 0; at < maps.size(); at++) {
      const auto& [parameter, dtype, swizzle, needs_repair, shape, strides, box] = launch.mappings[at];
      const uint32_t steps[] = {1, 1, 1, 1, 1};
      const int error = driver.encode(&maps[at], dtype, shape.size(), values[parameter], shape.data(), strides.data(),
                                      box.data(), steps, 0, swizzle, kPromoteTo128Bytes, 0);
      TORCH_CHECK(!error, "apply could not describe a tensor to a kernel, with CUDA error ", error);
      if (needs_repair) maps[at].words[1] &= ~kBitToRepair;
      addresses[parameter] = &maps[at];
    }
    LaunchAttribute overlap{kProgrammaticStreamSerialization, 1, {}};
    LaunchConfig config = launch.config;
    config.stream = stream;
    config.attributes = &overlap;
    config.attribute_count = launch.overlaps;
    const int error = driver.launch(&config, launch.function, addresses.data(), nullptr);
    TORCH_CHECK(!error, "a kernel that apply routed to failed to launch, with CUDA error ", error);
  }

  c10::SmallVector<at::Tensor, 4> results;
  for (const auto& source : route.results) results.push_back(source.exists() ? tensor_of(source) : at::Tensor());
  stack.erase(arguments, stack.end());
  for (auto& result : results) stack.emplace_back(std::move(result));
}

// The kernel that the dispatcher calls. It has no state of its own, so it is safe to enter after it is deregistered.
template <c10::DeviceType device>
void intercept(c10::OperatorKernel*, const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  std::unique_lock locked(lock);
  const auto attachment = attachments[device == c10::kCUDA].at(op);
  locked.unlock();
  if (paused || !attachment->cache) return attachment->eager.callBoxed(op, keys, stack);

  Cache& cache = *attachment->cache;
  const size_t count = op.schema().arguments().size();
  Key key(cache);
  Route* route = &cache.without_key;
  bool is_new = false;
  if (key.build(device, torch::jit::last(*stack, count))) {
    locked.lock();
    const auto found = cache.by_key.find(key.view());
    is_new = found == cache.by_key.end();
    route = !is_new ? found->second : cache.by_key.size() < cache.max_keys ? nullptr : &cache.overflow;
    locked.unlock();
  }
  if (route) {
    route->calls++;
    return route->results.empty() ? attachment->eager.callBoxed(op, keys, stack) : run_plan(*route, *stack, count);
  }
  struct Restore {
    const std::string_view outer = new_key;
    ~Restore() { new_key = outer; }
  } restore;
  new_key = is_new ? key.view() : std::string_view();
  attachment->router.callBoxed(*attachment->router_op, keys, stack);
}

void publish(const FastPath& fast_path, Attachment attachment) {
  auto shared = std::make_shared<const Attachment>(std::move(attachment));
  const std::lock_guard locked(lock);
  attachments[fast_path.device_key == c10::DispatchKey::CUDA][fast_path.cache->op].swap(shared);
}

c10::KernelFunction kernel_of(const c10::OperatorHandle& op, c10::DispatchKey key) {
  return op.operatorDef_->op.lookup(c10::DispatchKeySet(key));
}

}  // namespace

extern "C" {

void use_driver(void* launch, void* encode, void* get_context, void* set_context, void* current_stream) {
  driver.launch = reinterpret_cast<decltype(driver.launch)>(launch);
  driver.encode = reinterpret_cast<decltype(driver.encode)>(encode);
  driver.get_context = reinterpret_cast<decltype(driver.get_context)>(get_context);
  driver.set_context = reinterpret_cast<decltype(driver.set_context)>(set_context);
  driver.current_stream = reinterpret_cast<decltype(driver.current_stream)>(current_stream);
}

FastPath* new_fast_path(const char* name, const char* overload, int key_set_count, const int64_t* ordinary_key_sets,
                        int written_count, const int64_t* written, int has_no_derivative, int max_keys) {
  auto* cache = new Cache{c10::Dispatcher::singleton().findSchemaOrThrow(name, overload),
                          {ordinary_key_sets, ordinary_key_sets + key_set_count},
                          {written, written + written_count},
                          has_no_derivative != 0,
                          size_t(max_keys)};
  return new FastPath{std::shared_ptr<Cache>(cache)};
}

void delete_fast_path(FastPath* fast_path) { delete fast_path; }

void attach(FastPath* fast_path, const char* device_key, const char* registration_key, const char* router_name) {
  struct Silent : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  const c10::WarningUtils::WarningHandlerGuard overriding_is_meant(&silent);
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto op = fast_path->cache->op, router = dispatcher.findSchemaOrThrow(router_name, "");
  fast_path->device_key = c10::parseDispatchKey(device_key);
  const auto eager = kernel_of(op, fast_path->device_key);
  publish(*fast_path, {eager, kernel_of(router, c10::DispatchKey::CPU), router, fast_path->cache});

  // The dispatcher overwrites its table's entry a field at a time, while other threads read it. With eager's functor
  // in our entry too, any mixture of the two entries is a valid kernel.
  auto ours = eager;
  ours.unboxed_kernel_func_ = ours.sym_unboxed_kernel_func_ = nullptr;
  ours.boxed_kernel_func_.boxed_kernel_func_ =
      fast_path->device_key == c10::DispatchKey::CUDA ? intercept<c10::kCUDA> : intercept<c10::kCPU>;
  fast_path->registration.emplace(dispatcher.registerImpl(
      op.operator_name(), c10::parseDispatchKey(registration_key), ours, std::nullopt, nullptr, "orchestrator.apply"));
}

void detach(FastPath* fast_path) {
  std::unique_lock locked(lock);
  const auto attached = attachments[fast_path->device_key == c10::DispatchKey::CUDA].at(fast_path->cache->op);
  locked.unlock();
  fast_path->registration.reset();
  publish(*fast_path, {attached->eager});
}

void set_paused(int value) { paused = value; }

// The routes themselves stay, for their counts.
void forget(FastPath* fast_path) {
  const std::lock_guard locked(lock);
  fast_path->cache->by_key.clear();
}

Route* route_without_key(FastPath* fast_path) { return &fast_path->cache->without_key; }

Route* overflow_route(FastPath* fast_path) { return &fast_path->cache->overflow; }

Route* new_route(FastPath* fast_path) {
  const std::lock_guard locked(lock);
  return fast_path->cache->routes.emplace_back(std::make_unique<Route>()).get();
}

void run_on_gpu(Route* route, int index) {
  route->device = c10::Device(c10::kCUDA, index);
  driver.get_context(&route->context);
}

void add_allocation(Route* route, int rank, const int64_t* shape, const int64_t* strides, int dtype) {
  route->allocations.push_back({{shape, shape + rank}, {strides, strides + rank}, c10::ScalarType(dtype)});
}

void add_launch(Route* route, void* function, int x, int y, int z, int threads, int shared_bytes, int overlaps) {
  const LaunchConfig config{{unsigned(x), unsigned(y), unsigned(z)}, {unsigned(threads), 1, 1}, unsigned(shared_bytes)};
  route->launches.push_back({function, config, overlaps != 0, {}, {}});
}

void add_parameter(Route* route, int argument, int item, int allocation, uint64_t bits) {
  route->launches.back().parameters.push_back({{argument, item, allocation}, bits});
}

// It applies to the parameter that was added last.
void map_parameter(Route* route, int dtype, int swizzle, int needs_repair, int rank, const int64_t* shape,
                   const int64_t* strides, const int64_t* box) {
  Launch& launch = route->launches.back();
  launch.mappings.push_back({launch.parameters.size() - 1, dtype, swizzle, needs_repair != 0, {shape, shape + rank},
                             {strides, strides + rank - 1}, {box, box + rank}});
}

void add_result(Route* route, int argument, int item, int allocation) {
  route->results.push_back({argument, item, allocation});
}

// For the key of the call that this thread has in the router. Without a route, such calls keep going to the router.
void remember(FastPath* fast_path, Route* route) {
  if (new_key.empty()) return;
  const std::lock_guard locked(lock);
  fast_path->cache->by_key.emplace(new_key, route);
}

int64_t calls_of(const Route* route) { return route->calls; }

}  // extern "C"
