// The parts of a CUDA device that torch looks for in C++: an allocator, a device guard, hooks and a generator.
// It is loaded before torch is imported. Python reaches it through the `sim_` functions at the end (native.py).
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>

using namespace c10;

namespace {

constexpr int kMaxGpus = 16;
constexpr size_t kBlock = 512;  // the caching allocator rounds to this: kMinBlockSize in c10/core/AllocatorConfig.h

int gpu_count = 0;
thread_local DeviceIndex current_gpu = 0;  // as in CUDA, a new thread starts on GPU 0 and on the default stream
thread_local StreamId current_streams[kMaxGpus] = {};

// Lies in the block before each allocation's data, where races.py reads it.
struct Header {
  int64_t tick, bytes, stream, device;
};

std::mutex mutex;
int64_t ticks = 0;           // one count orders all allocations and all kernels
std::vector<int64_t> freed;  // the ticks of freed allocations that Python has yet to hear of
int64_t capacity[kMaxGpus], allocated[kMaxGpus], peak[kMaxGpus];
bool has_context[kMaxGpus];

void release(void* block) {
  auto* header = static_cast<Header*>(block);
  std::lock_guard<std::mutex> lock(mutex);
  freed.push_back(header->tick);
  allocated[header->device] -= header->bytes;
  free(block);
}

struct GpuAllocator : Allocator {
  DataPtr allocate(size_t requested) override {
    const int gpu = current_gpu;
    TORCH_CHECK(gpu_count > 0, "No CUDA GPUs are available");
    if (requested == 0) return DataPtr(nullptr, Device(kCUDA, gpu));
    const int64_t bytes = (requested + kBlock - 1) / kBlock * kBlock;
    std::lock_guard<std::mutex> lock(mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, allocated[gpu] + bytes <= capacity[gpu], "CUDA out of memory. Tried to allocate ",
                     bytes, " bytes. GPU ", gpu, " allows ", capacity[gpu], " bytes, and ", allocated[gpu], " are in use.");
    auto* block = static_cast<char*>(aligned_alloc(kBlock, kBlock + bytes));
    TORCH_CHECK(block, "the host has no memory for a simulated allocation of ", bytes, " bytes");
    memset(block + kBlock, 0xFF, bytes);  // NaN in every float format, so that a read of unwritten memory shows
    *reinterpret_cast<Header*>(block) = {++ticks, bytes, current_streams[gpu], gpu};
    allocated[gpu] += bytes;
    peak[gpu] = std::max(peak[gpu], allocated[gpu]);
    has_context[gpu] = true;
    return DataPtr(block + kBlock, block, release, Device(kCUDA, gpu));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;

// The autograd engine orders its streams through this interface, so its events must reach the race checker too.
enum Call : int64_t { kRecordEvent, kWaitEvent, kDestroyEvent, kSynchronizeStream, kSynchronizeEvent, kRecordStream };
void (*tell_python)(int64_t call, int64_t subject, int64_t device, int64_t stream) = nullptr;

void tell(Call call, const void* subject, int64_t device = 0, int64_t stream = 0) {
  if (tell_python) tell_python(call, reinterpret_cast<int64_t>(subject), device, stream);
}

int64_t next_tick() {
  std::lock_guard<std::mutex> lock(mutex);
  return ++ticks;
}

struct GpuGuard : impl::DeviceGuardImplInterface {
  static Device indexed(Device device) { return device.index() < 0 ? Device(kCUDA, current_gpu) : device; }

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return gpu_count; }
  Device getDevice() const override { return Device(kCUDA, current_gpu); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < gpu_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override { current_gpu = indexed(device).index(); }
  Device exchangeDevice(Device device) const override {
    const Device old = getDevice();
    setDevice(device);
    return old;
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, indexed(device), current_streams[indexed(device).index()]);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::UNSAFE, indexed(device), 0); }
  Stream getNewStream(Device device, int) const override { return Stream(Stream::UNSAFE, indexed(device), next_tick()); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    const Stream old = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return old;
  }
  bool queryStream(const Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  void synchronizeStream(const Stream& stream) const override {
    tell(kSynchronizeStream, nullptr, stream.device_index(), stream.id());
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    tell(kRecordStream, data.get(), stream.device_index(), stream.id());
  }

  void record(void** event, const Stream& stream, const DeviceIndex, const EventFlag) const override {
    if (!*event) *event = reinterpret_cast<void*>(next_tick());
    tell(kRecordEvent, *event, stream.device_index(), stream.id());
  }
  void block(void* event, const Stream& stream) const override {
    if (event) tell(kWaitEvent, event, stream.device_index(), stream.id());
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override {
    if (event) tell(kDestroyEvent, event);
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event) tell(kSynchronizeEvent, event);
  }
};

// The host's engine under a CUDA label. operators.py draws from it.
struct GpuGenerator : at::CPUGeneratorImpl {
  explicit GpuGenerator(DeviceIndex gpu) {
    device_ = Device(kCUDA, gpu);
    key_set_ = DispatchKeySet(DispatchKey::CUDA);
  }
};

at::Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
                 std::optional<bool> pin_memory, std::optional<MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");  // aten/src/ATen/cuda/EmptyTensor.cpp
  DeviceGuard guard(device.value_or(Device(kCUDA)));
  return at::detail::empty_generic(size, &allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
                         std::optional<Device> device, std::optional<bool>) {
  DeviceGuard guard(device.value_or(Device(kCUDA)));
  return at::detail::empty_strided_generic(size, stride, &allocator, DispatchKeySet(DispatchKey::CUDA),
                                           dtype_or_default(dtype));
}

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return gpu_count > 0; }
  bool hasCUDA() const override { return gpu_count > 0; }
  bool hasPrimaryContext(DeviceIndex gpu) const override { return has_context[gpu]; }
  DeviceIndex deviceCount() const override { return gpu_count; }
  int getNumGPUs() const override { return gpu_count; }
  DeviceIndex current_device() const override { return current_gpu; }
  DeviceIndex getCurrentDevice() const override { return current_gpu; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return &allocator; }
  Generator getNewGenerator(DeviceIndex gpu) const override { return make_generator<GpuGenerator>(gpu); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, GpuGuard);

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
}

extern "C" {

void sim_start(int64_t gpus, int64_t bytes) {
  gpu_count = gpus;
  std::fill_n(capacity, kMaxGpus, bytes);
  SetAllocator(kCUDA, &allocator);
}
void sim_set_listener(decltype(tell_python) listener) { tell_python = listener; }
int64_t sim_tick() { return next_tick(); }

int64_t sim_device() { return current_gpu; }
void sim_set_device(int64_t gpu) { current_gpu = gpu; }
int64_t sim_stream(int64_t gpu) { return current_streams[gpu]; }
void sim_set_stream(int64_t gpu, int64_t stream) { current_streams[gpu] = stream; }

int64_t sim_has_context(int64_t gpu) { return has_context[gpu]; }
int64_t sim_allocated(int64_t gpu) { return allocated[gpu]; }
int64_t sim_peak(int64_t gpu) { return peak[gpu]; }
void sim_reset_peak(int64_t gpu) { peak[gpu] = allocated[gpu]; }
void sim_set_capacity(int64_t gpu, int64_t bytes) { capacity[gpu] = bytes; }

// The tick of an allocation that has been freed, or 0 when all have been told.
int64_t sim_pop_freed() {
  std::lock_guard<std::mutex> lock(mutex);
  if (freed.empty()) return 0;
  const int64_t tick = freed.back();
  freed.pop_back();
  return tick;
}

// Exchanges two storages' memory. A CPU build of torch cannot resize a CUDA storage, and FSDP2 frees weights that way.
void sim_swap_storages(StorageImpl* a, StorageImpl* b) {
  const size_t bytes = a->nbytes();
  a->set_nbytes(b->nbytes());
  b->set_nbytes(bytes);
  std::swap(a->mutable_data_ptr(), b->mutable_data_ptr());
}

}  // extern "C"
