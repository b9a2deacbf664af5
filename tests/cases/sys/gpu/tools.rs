//! Fatbins, storage and profiling.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::{env, fs};

use cuda_rt::{Device, LaunchConfig, Loan, Module};
use cuda_sys::cufile::*;
use cuda_sys::cupti::*;
use cuda_tests::libraries::{CALLEE, CALLER, fatbin, link};
use cuda_tests::{Outcome, call, create};

use crate::checks::stream;

pub fn nvfatbin_wraps_a_kernel_that_runs() -> Outcome {
    let device = Device::new(0)?;
    let (major, minor) = device.compute_capability();
    let cubin = link(&format!("sm_{major}{minor}"), &[CALLER, CALLEE])?;
    let fatbin = fatbin(&format!("{major}{minor}"), &cubin)?;
    let kernel = Module::load(&device, &fatbin)?.kernel("store")?;
    let stream = stream()?;
    let mut output = stream.zeros::<u32>(1)?;
    // SAFETY: the kernel takes a pointer to one 32-bit word.
    unsafe { stream.launch(&kernel, LaunchConfig::new(1, 1), (&mut output,)) }?;
    assert_eq!(stream.download(&output)?, [42]);
    Ok(())
}

pub fn cufile_opens_and_registers_a_buffer() -> Outcome {
    let stream = stream()?;
    let mut buffer = stream.zeros::<u8>(1 << 20)?;
    stream.synchronize()?;
    stream.lend([Loan::write(&mut buffer)], |_, [address]| {
        call!(cuFileDriverOpen());
        call!(cuFileBufRegister(address as _, 1 << 20, 0));
        call!(cuFileBufDeregister(address as _));
        // SAFETY: cuFile only looks the address up.
        let again = unsafe { cuFileBufDeregister(address as _) };
        assert_eq!(again.err, CUfileOpError::CU_FILE_MEMORY_NOT_REGISTERED);
        call!(cuFileDriverClose());
    })?;
    Ok(())
}

/// Names a folder whose files cuFile takes. It asks udev about the disk, which a container may lack.
const FOLDER_VARIABLE: &str = "CUDA_TESTS_CUFILE_DIR";

pub fn has_cufile_folder() -> Result<(), String> {
    match env::var_os(FOLDER_VARIABLE) {
        Some(_) => Ok(()),
        None => Err(format!("needs a folder that cuFile can use, in {FOLDER_VARIABLE}")),
    }
}

/// Without NVIDIA's storage driver, cuFile passes the bytes through the host.
pub fn cufile_reads_a_file_into_device_memory_and_writes_it_back() -> Outcome {
    const SIZE: usize = 8192;
    let bytes: Vec<_> = (0..SIZE).map(|index| (index % 251) as u8).collect();
    let mut file = tempfile::NamedTempFile::new_in(env::var(FOLDER_VARIABLE)?)?;
    file.write_all(&bytes)?;
    let stream = stream()?;
    let mut buffer = stream.zeros::<u8>(SIZE)?;
    stream.synchronize()?;

    stream.lend([Loan::write(&mut buffer)], |_, [address]| {
        call!(cuFileDriverOpen());
        let mut description = CUfileDescr_t {
            type_: CUfileFileHandleType::CU_FILE_HANDLE_TYPE_OPAQUE_FD,
            ..CUfileDescr_t::ZEROED
        };
        description.handle.fd = file.as_raw_fd();
        let handle = create!(cuFileHandleRegister(&mut description));
        // SAFETY: the buffer has `SIZE` bytes, and the file is open.
        unsafe {
            assert_eq!(cuFileRead(handle, address as _, SIZE, 0, 0), SIZE as isize);
            assert_eq!(cuFileWrite(handle, address as _, SIZE, SIZE as _, 0), SIZE as isize);
            cuFileHandleDeregister(handle);
        }
        call!(cuFileDriverClose());
    })?;
    assert_eq!(stream.download(&buffer)?, bytes);
    assert_eq!(fs::read(file.path())?, bytes.repeat(2));
    Ok(())
}

/// The value and size of each memset that CUPTI has reported.
static MEMSETS: Mutex<Vec<(u32, u64)>> = Mutex::new(Vec::new());

unsafe extern "C" fn give_buffer(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize) {
    // Records are aligned to 8 bytes.
    let words = vec![0_u64; 1 << 16].leak();
    // SAFETY: CUPTI passes three pointers to write to.
    unsafe {
        *size = size_of_val(words);
        *buffer = words.as_mut_ptr().cast();
        *most_records = 0;
    }
}

unsafe extern "C" fn take_buffer(_: CUcontext, _: u32, buffer: *mut u8, _: usize, used: usize) {
    let mut record = std::ptr::null_mut();
    // SAFETY: CUPTI has filled `used` bytes, and a record's kind says which struct it is.
    unsafe {
        while cuptiActivityGetNextRecord(buffer, used, &mut record).result().is_ok() {
            if (*record).kind == CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_MEMSET {
                let memset = &*record.cast::<CUpti_ActivityMemset4>();
                MEMSETS.lock().unwrap().push((memset.value, memset.bytes));
            }
        }
    }
}

pub fn cupti_records_a_memset() -> Outcome {
    let stream = stream()?;
    let mut buffer = stream.zeros::<u8>(12_345)?;
    stream.synchronize()?;
    call!(cuptiActivityRegisterCallbacks(Some(give_buffer), Some(take_buffer)));
    call!(cuptiActivityEnable(CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_MEMSET));
    stream.fill(&mut buffer, 7)?;
    stream.synchronize()?;
    call!(cuptiActivityFlushAll(CUpti_ActivityFlag::CUPTI_ACTIVITY_FLAG_FLUSH_FORCED.into()));
    assert_eq!(*MEMSETS.lock().unwrap(), [(7, 12_345)]);
    Ok(())
}
