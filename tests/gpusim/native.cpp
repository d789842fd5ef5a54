// The parts of a CUDA device that torch looks for in C++: an allocator, a device guard, hooks and a generator.
// It is loaded before torch is imported. Python reaches it through the `sim_` functions at the end (native.py).
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <deque>
#include <mutex>

using namespace c10;

namespace {

constexpr int kMaxGpus = 16;
constexpr size_t kBlock = 512;  // the caching allocator rounds to this: kMinBlockSize in c10/core/AllocatorConfig.h

int gpu_count = 0;
thread_local DeviceIndex current_gpu = 0;  // as in CUDA, a new thread starts on GPU 0 and on the default stream
thread_local StreamId current_streams[kMaxGpus] = {};

// What happens in C++ and bears on the order of streams. races.py reads these, in order, before it does anything.
enum Kind : int64_t { kAllocate, kFree, kRecordStream, kRecordEvent, kWaitEvent, kDestroyEvent, kSyncStream, kSyncEvent };
struct Message {
  int64_t kind, subject, device, stream;  // the subject is an address, or an event's number
};

std::mutex mutex;
auto& messages = *new std::deque<Message>;  // never destroyed, as tensors are freed until the process ends
int64_t capacity[kMaxGpus], allocated[kMaxGpus], peak[kMaxGpus];
bool has_context[kMaxGpus];
std::atomic<int64_t> last_number = 0;  // of streams and events

void post(Kind kind, const void* subject, int64_t device = 0, int64_t stream = 0) {
  std::lock_guard<std::mutex> lock(mutex);
  messages.push_back({kind, reinterpret_cast<int64_t>(subject), device, stream});
}

struct Block {
  void* data;
  int64_t bytes, gpu;
};

void release(void* context) {
  auto* block = static_cast<Block*>(context);
  post(kFree, block->data);
  std::lock_guard<std::mutex> lock(mutex);
  allocated[block->gpu] -= block->bytes;
  free(block->data);
  delete block;
}

struct GpuAllocator : Allocator {
  DataPtr allocate(size_t requested) override {
    const int gpu = current_gpu;
    TORCH_CHECK(gpu_count > 0, "No CUDA GPUs are available");
    if (requested == 0) return DataPtr(nullptr, Device(kCUDA, gpu));
    const int64_t bytes = (requested + kBlock - 1) / kBlock * kBlock;
    void* data = nullptr;
    {
      std::lock_guard<std::mutex> lock(mutex);
      TORCH_CHECK_WITH(OutOfMemoryError, allocated[gpu] + bytes <= capacity[gpu], "CUDA out of memory. Tried to allocate ",
                       bytes, " bytes. GPU ", gpu, " allows ", capacity[gpu], ", and ", allocated[gpu], " are in use.");
      data = aligned_alloc(kBlock, bytes);
      TORCH_CHECK(data, "the host has no memory for a simulated allocation of ", bytes, " bytes");
      allocated[gpu] += bytes;
      peak[gpu] = std::max(peak[gpu], allocated[gpu]);
      has_context[gpu] = true;
    }
    memset(data, 0xFF, bytes);  // NaN in every float format, so that a read of unwritten memory shows
    post(kAllocate, data, gpu, current_streams[gpu]);
    return DataPtr(data, new Block{data, bytes, gpu}, release, Device(kCUDA, gpu));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;

// torch.Stream, torch.Event and the autograd engine all order their work through this interface.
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
  Stream getNewStream(Device device, int) const override { return Stream(Stream::UNSAFE, indexed(device), ++last_number); }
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
    post(kSyncStream, nullptr, stream.device_index(), stream.id());
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    post(kRecordStream, data.get(), stream.device_index(), stream.id());
  }

  void synchronizeDevice(const DeviceIndex gpu) const override { post(kSyncStream, nullptr, gpu, /*all*/ -1); }

  void record(void** event, const Stream& stream, const DeviceIndex, const EventFlag) const override {
    if (!*event) *event = reinterpret_cast<void*>(++last_number);
    post(kRecordEvent, *event, stream.device_index(), stream.id());
  }
  void block(void* event, const Stream& stream) const override {
    if (event) post(kWaitEvent, event, stream.device_index(), stream.id());
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override {
    if (event) post(kDestroyEvent, event);
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event) post(kSyncEvent, event);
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

// `scaled_dot_product_attention` asks this which kernel to run. The answer is in kernels/attention_choice.py.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool causal, std::optional<double> scale,
                         bool enable_gqa) {
  return at::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, enable_gqa);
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
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
}

int64_t sim_device() { return current_gpu; }
void sim_set_device(int64_t gpu) { current_gpu = gpu; }
int64_t sim_stream(int64_t gpu) { return current_streams[gpu]; }
void sim_set_stream(int64_t gpu, int64_t stream) { current_streams[gpu] = stream; }

int64_t sim_allocated(int64_t gpu) { return allocated[gpu]; }
int64_t sim_peak(int64_t gpu) { return peak[gpu]; }
void sim_reset_peak(int64_t gpu) { peak[gpu] = allocated[gpu]; }
void sim_set_capacity(int64_t gpu, int64_t bytes) { capacity[gpu] = bytes; }

// Writes the oldest message to `into`, or returns false if there is none.
bool sim_pop_message(Message* into) {
  std::lock_guard<std::mutex> lock(mutex);
  if (messages.empty()) return false;
  *into = messages.front();
  messages.pop_front();
  return true;
}

// Exchanges two storages' memory. A CPU build of torch cannot resize a CUDA storage, and FSDP2 frees weights that way.
void sim_swap_storages(StorageImpl* a, StorageImpl* b) {
  const size_t bytes = a->nbytes();
  a->set_nbytes(b->nbytes());
  b->set_nbytes(bytes);
  std::swap(a->mutable_data_ptr(), b->mutable_data_ptr());
}

}  // extern "C"
