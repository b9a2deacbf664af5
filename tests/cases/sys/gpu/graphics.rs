//! OpenGL and EGL interop, on an EGL display that needs no screen.

use std::error::Error;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};

use cuda_sys::driver::*;
use cuda_sys::runtime::{cudaGraphicsResource, cudaGraphicsUnregisterResource};
use cuda_sys::{
    egl::*, egl_runtime::cudaEGLStreamConsumerConnect, gl::*,
    gl_runtime::cudaGraphicsGLRegisterBuffer,
};
use cuda_tests::{Outcome, call, create};

type Handle = *mut c_void;

const EGL_CUDA_DEVICE_NV: i32 = 0x323A;
const EGL_NONE: i32 = 0x3038;
const EGL_OPENGL_API: u32 = 0x30A2;
const EGL_PLATFORM_DEVICE_EXT: u32 = 0x313F;
const EGL_STREAM_STATE_KHR: u32 = 0x3214;
const EGL_STREAM_STATE_CONNECTING_KHR: i32 = 0x3216;
const EGL_STREAM_STATE_EMPTY_KHR: i32 = 0x3217;
const GL_DYNAMIC_DRAW: u32 = 0x88E8;

/// Calls an EGL or OpenGL function, with the type of each argument and of the result.
macro_rules! graphics {
    ($name:literal($($argument:expr => $type:ty),*) $(-> $returns:ty)?) => {{
        let address = address_of($name)?;
        // SAFETY: the signature is the one that Khronos specifies, and each pointer is to a live value.
        unsafe {
            std::mem::transmute::<Handle, unsafe extern "C" fn($($type),*) $(-> $returns)?>(address)($($argument),*)
        }
    }};
}

fn address_of(name: &CStr) -> Result<Handle, Box<dyn Error>> {
    // SAFETY: this is the system's EGL loader, which stays loaded, and the signature is from `egl.h`.
    let address = unsafe {
        let egl = Box::leak(Box::new(libloading::Library::new("libEGL.so.1")?));
        egl.get::<unsafe extern "C" fn(*const c_char) -> Handle>(c"eglGetProcAddress")?(
            name.as_ptr(),
        )
    };
    if address.is_null() { Err(format!("EGL has no {name:?}").into()) } else { Ok(address) }
}

/// The EGL device that is CUDA's first.
fn egl_device() -> Result<Handle, Box<dyn Error>> {
    let mut devices = [null_mut(); 16];
    let mut count = 0;
    graphics!(c"eglQueryDevicesEXT"(16 => i32, devices.as_mut_ptr() => *mut Handle, &mut count => *mut i32) -> u32);
    for &device in &devices[..count as usize] {
        let mut ordinal = -1;
        graphics!(c"eglQueryDeviceAttribEXT"(device => Handle, EGL_CUDA_DEVICE_NV => i32, &mut ordinal => *mut isize) -> u32);
        if ordinal == 0 {
            return Ok(device);
        }
    }
    Err("EGL does not list the GPU".into())
}

pub fn has_egl() -> Result<(), String> {
    egl_device()
        .map(drop)
        .map_err(|error| format!("needs libEGL and NVIDIA's graphics driver: {error}"))
}

/// Makes the first device's context current, and opens its display.
fn display() -> Result<Handle, Box<dyn Error>> {
    call!(cuInit(0));
    let context = create!(cuDevicePrimaryCtxRetain(0));
    call!(cuCtxSetCurrent(context));
    let device = egl_device()?;
    let display = graphics!(c"eglGetPlatformDisplayEXT"(
        EGL_PLATFORM_DEVICE_EXT => u32, device => Handle, null() => *const i32
    ) -> Handle);
    let status = graphics!(c"eglInitialize"(display => Handle, null_mut() => *mut i32, null_mut() => *mut i32) -> u32);
    assert_eq!(status, 1);
    Ok(display)
}

pub fn cuda_fills_an_opengl_buffer() -> Outcome {
    let display = display()?;
    let none: Handle = null_mut();
    graphics!(c"eglBindAPI"(EGL_OPENGL_API => u32) -> u32);
    let context = graphics!(c"eglCreateContext"(
        display => Handle, none => Handle, none => Handle, null() => *const i32
    ) -> Handle);
    let status = graphics!(c"eglMakeCurrent"(
        display => Handle, none => Handle, none => Handle, context => Handle
    ) -> u32);
    assert_eq!(status, 1);
    let mut words = [1_u32; 4];
    let mut buffer = 0;
    graphics!(c"glCreateBuffers"(1 => i32, &mut buffer => *mut u32));
    graphics!(c"glNamedBufferData"(buffer => u32, 16 => isize, words.as_ptr() => *const u32, GL_DYNAMIC_DRAW => u32));

    let mut resource = create!(cuGraphicsGLRegisterBuffer(buffer, 0));
    call!(cuGraphicsMapResources(1, &mut resource, null_mut()));
    let mut size = 0;
    let address = create!(cuGraphicsResourceGetMappedPointer(&mut size, resource));
    assert_eq!(size, 16);
    call!(cuMemsetD32(address, 42, 3));
    call!(cuGraphicsUnmapResources(1, &mut resource, null_mut()));
    call!(cuGraphicsUnregisterResource(resource));
    graphics!(c"glGetNamedBufferSubData"(buffer => u32, 0 => isize, 16 => isize, words.as_mut_ptr() => *mut u32));
    assert_eq!(words, [42, 42, 42, 1]);

    let resource: *mut cudaGraphicsResource = create!(cudaGraphicsGLRegisterBuffer(buffer, 0));
    call!(cudaGraphicsUnregisterResource(resource));
    Ok(())
}

fn egl_stream(display: Handle) -> Result<EGLStreamKHR, Box<dyn Error>> {
    Ok(graphics!(c"eglCreateStreamKHR"(display => Handle, &EGL_NONE => *const i32) -> Handle))
}

fn state_of(display: Handle, stream: EGLStreamKHR) -> Result<i32, Box<dyn Error>> {
    let mut state = 0;
    graphics!(c"eglQueryStreamKHR"(
        display => Handle, stream => Handle, EGL_STREAM_STATE_KHR => u32, &mut state => *mut i32
    ) -> u32);
    Ok(state)
}

pub fn cuda_connects_to_both_ends_of_an_egl_stream() -> Outcome {
    let display = display()?;
    let stream = egl_stream(display)?;
    let mut consumer = create!(cuEGLStreamConsumerConnect(stream));
    assert_eq!(state_of(display, stream)?, EGL_STREAM_STATE_CONNECTING_KHR);
    let mut producer = create!(cuEGLStreamProducerConnect(stream, 64, 64));
    assert_eq!(state_of(display, stream)?, EGL_STREAM_STATE_EMPTY_KHR);
    call!(cuEGLStreamProducerDisconnect(&mut producer));
    call!(cuEGLStreamConsumerDisconnect(&mut consumer));

    let stream = egl_stream(display)?;
    let _: CUeglStreamConnection = create!(cudaEGLStreamConsumerConnect(stream));
    assert_eq!(state_of(display, stream)?, EGL_STREAM_STATE_CONNECTING_KHR);
    Ok(())
}
