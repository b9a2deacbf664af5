//! State that higher layers keep for one capture, found by its type.

use std::any::Any;

#[derive(Default)]
pub(crate) struct Extras(Vec<Box<dyn Any>>);

impl Extras {
    /// The capture's `T`, which starts as the default.
    pub(crate) fn get<T: Any + Default>(&mut self) -> &mut T {
        let index = self.0.iter().position(|extra| extra.is::<T>()).unwrap_or_else(|| {
            self.0.push(Box::new(T::default()));
            self.0.len() - 1
        });
        self.0[index].downcast_mut().expect("the entry was found by this type")
    }
}
