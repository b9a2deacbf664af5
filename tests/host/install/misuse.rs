//! What must not compile. Each line that ends in an error code must give that error, and no other
//! line may give any.

use std::rc::Rc;

use cuda_rt::*;

fn main() {}

fn a_write_needs_a_mutable_borrow(stream: &Stream, buffer: DeviceBuffer<u8>) {
    stream.fill(&mut buffer, 0); // E0596
}

fn a_shared_borrow_cannot_be_written(stream: &Stream, buffer: &DeviceBuffer<u8>, view: View<u8>) {
    stream.fill(buffer, 0); // E0277
    stream.upload_into(view, &[0]); // E0277
    Loan::write(buffer); // E0277
}

fn a_write_excludes_other_uses(stream: &Stream, kernel: &Kernel, mut buffer: DeviceBuffer<u8>) {
    let config = LaunchConfig::new(1, 1);
    stream.copy(&mut buffer, &buffer); // E0502
    unsafe { stream.launch(kernel, config, (&mut buffer, &buffer)) }; // E0502
    unsafe { stream.launch(kernel, config, (&mut buffer, &mut buffer)) }; // E0499
    stream.lend([Loan::write(&mut buffer)], |_, _| stream.download(&buffer)); // E0502
    let (front, back) = buffer.view_mut().split_at(1).unwrap();
    stream.copy(front, &back);
}

fn a_mutable_view_is_not_copied(stream: &Stream, view: ViewMut<u8>) {
    stream.fill(view, 0);
    stream.fill(view, 1); // E0382
}

fn a_view_ends_with_its_buffer(stream: &Stream, buffer: DeviceBuffer<u8>) {
    let view = buffer.view();
    drop(buffer); // E0505
    stream.download(view);
}

fn a_mapping_excludes_the_device(stream: &Stream, mut managed: ManagedBuffer<u8>) {
    let mapping = managed.map().unwrap();
    stream.fill(&mut managed, 0); // E0499
    drop(mapping);
}

fn a_transfer_owns_its_buffer(stream: &Stream, to: ViewMut<u8>, mut pinned: PinnedBuffer<u8>) {
    std::mem::forget(stream.upload_async(to, pinned));
    pinned[0] = 1; // E0382
}

fn a_transfer_takes_no_borrow(stream: &Stream, from: View<u8>, pinned: &mut PinnedBuffer<u8>) {
    stream.download_async(pinned, from); // E0308
    stream.download_async(vec![0u8], from); // E0308
}

fn a_callback_borrows_nothing(stream: &Stream) {
    let local = 0;
    stream.callback(|| println!("{local}")); // E0373
}

fn a_callback_is_send(stream: &Stream, local: Rc<u8>) {
    stream.callback(move || drop(local)); // E0277
}

fn an_owner_is_send(device: &Device, stream: &Stream, owner: Rc<()>) {
    unsafe { Stream::from_raw(device, stream.as_raw(), owner) }; // E0277
}

fn handles_are_send_but_a_gate_is_not() {
    fn send<T: Send>() {}
    fn share<T: Send + Sync>() {}
    share::<(Device, Stream, Event, Module, Kernel, Graph, Error, Transfer<u8>)>();
    share::<(DeviceBuffer<u8>, View<u8>, ViewMut<u8>, PinnedBuffer<u8>, ManagedBuffer<u8>)>();
    send::<SendGate>();
    send::<Gate>(); // E0277
}

#[derive(Clone, Copy)]
enum Colour {
    Red,
}

fn any_bytes_are_a_valid_element(device: &Device, stream: &Stream, view: View<u8>) {
    stream.alloc::<[f32; 4]>(1);
    stream.alloc::<bool>(1); // E0277
    stream.alloc::<char>(1); // E0277
    stream.zeros::<String>(1); // E0277
    stream.upload(&[Colour::Red]); // E0277
    stream.upload(&[&1u8]); // E0277
    stream.upload(&[(1u8, 1u32)]); // E0277
    view.cast::<bool>(); // E0277
    PinnedBuffer::<bool>::zeros(device, 1); // E0599
    ManagedBuffer::<Colour>::zeros(device, 1); // E0599
}

fn a_copy_keeps_the_element_type(stream: &Stream, to: &mut DeviceBuffer<u32>) {
    stream.upload_into(to, &[1.0f32]); // E0308
}

fn host_memory_is_no_argument(stream: &Stream, kernel: &Kernel, owned: DeviceBuffer<u8>) {
    let config = LaunchConfig::new(1, 1);
    unsafe { stream.launch(kernel, config, (&[1u8][..],)) }; // E0277
    unsafe { stream.launch(kernel, config, (&1u32,)) }; // E0277
    unsafe { stream.launch(kernel, config, (vec![1u8],)) }; // E0277
    unsafe { stream.launch(kernel, config, (owned,)) }; // E0277
}

fn a_typed_kernel_takes_only_its_signature(
    (stream, kernel): (&Stream, &TypedKernel<fn(*mut f32, f32)>),
    (floats, doubles): (&mut DeviceBuffer<f32>, &mut DeviceBuffer<f64>),
) {
    let config = LaunchConfig::new(1, 1);
    unsafe { kernel.launch(stream, config, (&mut *floats, 2.0)) };
    unsafe { kernel.launch(stream, config, (&mut *floats, 2)) }; // E0277
    unsafe { kernel.launch(stream, config, (&*floats, 2.0)) }; // E0277
    unsafe { kernel.launch(stream, config, (Some(&*floats), 2.0)) }; // E0277
    unsafe { kernel.launch(stream, config, (doubles, 2.0)) }; // E0277
    unsafe { kernel.launch(stream, config, (floats,)) }; // E0277
}

fn a_list_and_a_lender_keep_their_borrows(stream: &Stream, mut buffer: DeviceBuffer<u8>) {
    let mut list = args::ArgList::new();
    list.push(&mut buffer);
    stream.download(&buffer); // E0502
    drop(list);
    stream.lend_each(|lend| lend.read(&stream.zeros::<u8>(1)?).map(drop)); // E0716
}

fn launching_adopting_and_resetting_are_unsafe(stream: &Stream, kernel: &Kernel) {
    stream.launch(kernel, LaunchConfig::new(1, 1), ()); // E0133
    DeviceBuffer::<u8>::from_raw(stream, 256, 1, ()); // E0133
    Device::reset(0); // E0133
    cudaDeviceReset(); // E0133
}
