// Remembers the Python router's decisions, so that a later call with the same layout never enters Python.
//
// In a model, a detour through Python costs about 30 microseconds a call, which is more than most kernels gain. This
// kernel is registered over the router's. It sends a layout that it knows to eager, or runs its plan, and passes
// any other on to the router. fast_path.py builds it, and calls the C functions at the end.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <shared_mutex>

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
  char opaque[128];
};
constexpr int kProgrammaticStreamSerialization = 6, kPromoteTo128Bytes = 2;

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

// Where the calls of one layout go. Without results, that is eager.
struct Route {
  c10::Device device{c10::kCPU};
  void* context = nullptr;
  std::vector<Allocation> allocations;
  std::vector<Launch> launches;
  std::vector<Source> results;
  std::atomic<int64_t> calls{0};
};

struct FastPath {
  c10::OperatorHandle op;
  c10::DispatchKey dispatch_key;
  std::optional<c10::SafeKernelFunction> eager, router;
  std::optional<c10::RegistrationHandleRAII> registration;
  std::shared_mutex lock;
  std::unordered_map<std::string, Route*> by_key;
  Route* all_others = nullptr;
  std::vector<std::unique_ptr<Route>> routes;
};

thread_local const std::string* key_in_router = nullptr;

template <typename T>
void append(std::string& key, const T& value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof value);
}

bool append_tensor(std::string& key, const at::Tensor& tensor) {
  append(key, tensor.defined());
  if (!tensor.defined()) return true;
  if (!tensor.has_storage() || tensor.is_conj() || tensor.is_neg()) return false;
  const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const int64_t facts[] = {int64_t(tensor.scalar_type()), tensor.get_device(), int64_t(address % 16), tensor.dim(), is_number};
  append(key, facts);
  key.append(reinterpret_cast<const char*>(tensor.sizes().data()), tensor.dim() * sizeof(int64_t));
  key.append(reinterpret_cast<const char*>(tensor.strides().data()), tensor.dim() * sizeof(int64_t));
  if (is_number) key.append(reinterpret_cast<const char*>(address), tensor.itemsize());
  return true;
}

// Adds all that call_key.py would. It gives false for a value that it cannot tell from others of its kind.
bool append_value(std::string& key, const c10::IValue& value) {
  if (value.isTensor()) return key += 'T', append_tensor(key, value.toTensor());
  if (value.isNone()) return key += 'N', true;
  if (value.isInt()) return key += 'I', append(key, value.toInt()), true;
  if (value.isDouble()) return key += 'D', append(key, value.toDouble()), true;
  if (value.isBool()) return key += value.toBool() ? 't' : 'f', true;
  if (value.isDevice()) return key += 'V' + value.toDevice().str() + '\0', true;
  if (value.isString()) return key += 'S', append(key, value.toStringRef().size()), key += value.toStringRef(), true;
  if (!value.isList()) return false;
  key += '[';
  for (const auto& item : value.toListRef()) {
    if (!append_value(key, item)) return false;
  }
  key += ']';
  return true;
}

void run_plan(const Route& route, c10::Stack& stack, size_t argument_count) {
  const c10::DeviceGuard on_device(route.device);
  const auto arguments = stack.end() - argument_count;
  c10::SmallVector<at::Tensor, 8> made;
  for (const auto& one : route.allocations) {
    made.push_back(at::empty_strided(one.shape, one.strides, at::TensorOptions(route.device).dtype(one.dtype)));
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
      const auto& [parameter, dtype, swizzle, shape, strides, box] = launch.mappings[at];
      const uint32_t steps[] = {1, 1, 1, 1, 1};
      const int error = driver.encode(&maps[at], dtype, shape.size(), values[parameter], shape.data(), strides.data(),
                                      box.data(), steps, 0, swizzle, kPromoteTo128Bytes, 0);
      TORCH_CHECK(!error, "apply could not describe a tensor to a kernel, with CUDA error ", error);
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

struct Kernel : c10::OperatorKernel {
  explicit Kernel(FastPath& fast_path) : fast_path(fast_path) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    std::string key;
    key.reserve(1024);
    const bool has_key = std::all_of(stack->end() - count, stack->end(), [&](auto& one) { return append_value(key, one); });
    if (Route* route = has_key ? find(key) : nullptr) {
      route->calls++;
      return route->results.empty() ? fast_path.eager->callBoxed(op, keys, stack) : run_plan(*route, *stack, count);
    }
    struct Restore {
      const std::string* outer = key_in_router;
      ~Restore() { key_in_router = outer; }
    } restore;
    key_in_router = has_key ? &key : nullptr;
    fast_path.router->callBoxed(op, keys, stack);
  }

  Route* find(const std::string& key) {
    const std::shared_lock reading(fast_path.lock);
    const auto found = fast_path.by_key.find(key);
    return found == fast_path.by_key.end() ? fast_path.all_others : found->second;
  }

  FastPath& fast_path;
};

}  // namespace

extern "C" {

void use_driver(void* launch, void* encode, void* get_context, void* set_context, void* current_stream) {
  driver.launch = reinterpret_cast<decltype(driver.launch)>(launch);
  driver.encode = reinterpret_cast<decltype(driver.encode)>(encode);
  driver.get_context = reinterpret_cast<decltype(driver.get_context)>(get_context);
  driver.set_context = reinterpret_cast<decltype(driver.set_context)>(set_context);
  driver.current_stream = reinterpret_cast<decltype(driver.current_stream)>(current_stream);
}

FastPath* new_fast_path(const char* name, const char* overload, const char* dispatch_key) {
  return new FastPath{c10::Dispatcher::singleton().findSchemaOrThrow(name, overload), c10::parseDispatchKey(dispatch_key)};
}

void delete_fast_path(FastPath* fast_path) { delete fast_path; }

// Call this before the router is registered, and `attach` after.
void note_eager(FastPath* fast_path) {
  fast_path->eager.emplace(fast_path->op.getComputedKernelForDispatchKey(fast_path->dispatch_key));
}

void attach(FastPath* fast_path) {
  struct Silent : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  const c10::WarningUtils::WarningHandlerGuard overriding_is_meant(&silent);
  fast_path->router.emplace(fast_path->op.getComputedKernelForDispatchKey(fast_path->dispatch_key));
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(*fast_path));
  fast_path->registration.emplace(c10::Dispatcher::singleton().registerImpl(
      fast_path->op.operator_name(), fast_path->dispatch_key, std::move(kernel), std::nullopt, nullptr, "orchestrator.apply"));
}

void detach(FastPath* fast_path) {
  fast_path->registration.reset();
  fast_path->router.reset();
  fast_path->eager.reset();
}

// The routes themselves stay, for their counts.
void forget(FastPath* fast_path) {
  const std::unique_lock writing(fast_path->lock);
  fast_path->by_key.clear();
  fast_path->all_others = nullptr;
}

Route* new_route(FastPath* fast_path, const char* device) {
  const std::unique_lock writing(fast_path->lock);
  Route* route = fast_path->routes.emplace_back(std::make_unique<Route>()).get();
  route->device = c10::Device(device);
  driver.get_context(&route->context);
  return route;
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
void map_parameter(
    Route* route, int dtype, int swizzle, int rank, const int64_t* shape, const int64_t* strides, const int64_t* box) {
  Launch& launch = route->launches.back();
  launch.mappings.push_back(
      {launch.parameters.size() - 1, dtype, swizzle, {shape, shape + rank}, {strides, strides + rank - 1}, {box, box + rank}});
}

void add_result(Route* route, int argument, int item, int allocation) {
  route->results.push_back({argument, item, allocation});
}

// For the layout of the call that this thread has in the router, or for every layout that is not known yet.
void remember(FastPath* fast_path, Route* route, int for_all_others) {
  const std::unique_lock writing(fast_path->lock);
  if (for_all_others) {
    fast_path->all_others = route;
  } else if (key_in_router) {
    fast_path->by_key.emplace(*key_in_router, route);
  }
}

int64_t calls_of(const Route* route) { return route->calls; }

}  // extern "C"
