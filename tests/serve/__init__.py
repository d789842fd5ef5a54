import os

# Ray reads these when it is first imported.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # with which Ray takes 127.0.0.1 as the machine's address
    RAY_memory_monitor_refresh_ms="0",
    RAY_enable_worker_prestart="0",
)
