//! Stands in for NVIDIA's library `libnvidia-ml.so.1`. A test compiles this file by itself into a shared library.
//!
//! The machine seems to have two GPUs. The utilization of GPU N is the number in the file `$FAKE_NVML_DIR/N`, and the
//! GPU seems lost while that file is missing.

use std::ffi::{c_char, c_uint};

const SUCCESS: c_uint = 0;
const GPU_IS_LOST: c_uint = 15;

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> c_uint {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: &mut c_uint) -> c_uint {
    *count = 2;
    SUCCESS
}

/// A device's handle is its index plus one.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, device: &mut usize) -> c_uint {
    *device = index as usize + 1;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetName(_device: usize, name: &mut [c_char; 2], _length: c_uint) -> c_uint {
    *name = [b'G' as c_char, 0];
    SUCCESS
}

/// The two rates are those of the GPU and of its memory.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUtilizationRates(device: usize, rates: &mut [c_uint; 2]) -> c_uint {
    let file = format!("{}/{}", std::env::var("FAKE_NVML_DIR").unwrap_or_default(), device - 1);
    let Some(percent) = std::fs::read_to_string(file).ok().and_then(|text| text.parse().ok()) else {
        return GPU_IS_LOST;
    };
    *rates = [percent, 0];
    SUCCESS
}

/// The fields are the structure's version, and the total, reserved, free and used bytes.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(_device: usize, memory: &mut [u64; 5]) -> c_uint {
    memory[1..].copy_from_slice(&[80 << 30, 0, 77 << 30, 3 << 30]);
    SUCCESS
}
