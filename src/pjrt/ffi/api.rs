//! Loading a plugin, and calling its functions.

use std::mem::ManuallyDrop;
use std::path::Path;

use libloading::Library;
use parking_lot::Mutex;

use super::Setting;
use super::abi::*;
use crate::error::{Code, Error, Result, bail, ensure, error};

/// Since this version of major 0, PJRT has only added to its table and to the ends of its structs.
const OLDEST_MINOR: i32 = 54;

type Function = unsafe extern "C" fn(Object) -> Object;

/// The function table of a plugin that has been checked and initialized.
#[derive(Clone, Copy)]
pub struct Api {
    functions: &'static [Option<Function>],
    pub minor: i32,
    /// Whether this is XLA's own plugin for GPUs, of any vendor.
    pub is_xla_gpu: bool,
}

impl Api {
    /// Loads a plugin. The library is never unloaded, since plugins leave threads and destructors
    /// behind.
    pub fn load(path: &Path) -> Result<Self> {
        // The path is made absolute, so that the loader searches no other folder.
        let path = path.canonicalize().map_err(Error::from_io)?;
        ensure!(path.is_file(), "it is not a file; give the path of the plugin's shared library");
        // SAFETY: this runs the library's initializers, which is what the user has asked for.
        let library = unsafe { Library::new(&path) }.map_err(|cause| {
            let detail = std::error::Error::source(&cause).unwrap_or(&cause);
            error!(InvalidArgument, "it cannot be loaded as a shared library: {detail}")
        })?;
        let library = ManuallyDrop::new(library);
        // SAFETY: `GetPjrtApi` has this type in every plugin.
        let entry =
            unsafe { library.get::<unsafe extern "C" fn() -> *const ApiHeader>("GetPjrtApi") };
        let Ok(entry) = entry else {
            bail!(InvalidArgument, "it is not a PJRT plugin, since it does not export GetPjrtApi")
        };
        // SAFETY: `GetPjrtApi` takes nothing, and returns null or a table that lasts as long as the
        // library.
        let api = unsafe { Self::of(entry()) }?;

        static INITIALIZED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
        let (mut initialized, address) = (INITIALIZED.lock(), api.functions.as_ptr().addr());
        if !initialized.contains(&address) {
            // SAFETY: `PluginInitialize` has no arguments.
            unsafe { api.call(PluginInitialize {}) }
                .map_err(|error| error.within("it cannot be initialized"))?;
            initialized.push(address);
        }
        Ok(api)
    }

    /// # Safety
    /// `table` must be null, or valid for good and as large as its first field says.
    unsafe fn of(table: *const ApiHeader) -> Result<Self> {
        // SAFETY: the size is the first field in every version.
        let size = unsafe { table.cast::<usize>().as_ref() }.copied().unwrap_or(0);
        ensure!(
            size >= size_of::<ApiHeader>(),
            FailedPrecondition,
            "its GetPjrtApi gives no table"
        );
        // SAFETY: the size covers the header.
        let ApiHeader { major, minor, extensions, .. } = *unsafe { &*table };
        ensure!(
            major == 0 && minor >= OLDEST_MINOR,
            Unimplemented,
            "it has PJRT version {major}.{minor}; use a build of it for 0.{OLDEST_MINOR} or a later 0.x"
        );
        let count = (size - size_of::<ApiHeader>()) / size_of::<Function>();
        ensure!(
            count > LAST_REQUIRED,
            FailedPrecondition,
            "its table has {count} functions, which is too few for PJRT version 0.{minor}"
        );
        // SAFETY: the size covers `count` functions, and null is a valid `Option<Function>`.
        let functions = unsafe { std::slice::from_raw_parts(table.add(1).cast(), count) };
        // SAFETY: the extensions are a list that ends in null, and lasts as long as the table.
        let is_xla_gpu = unsafe {
            std::iter::successors(extensions.as_ref(), |extension| extension.next.as_ref())
                .any(|extension| extension.kind == GPU_EXTENSION)
        };
        Ok(Self { functions, minor, is_xla_gpu })
    }

    fn function<T: Call>(&self) -> Result<Function> {
        self.functions.get(T::INDEX).copied().flatten().ok_or_else(|| {
            let name = std::any::type_name::<T>().rsplit(':').next().unwrap_or_default();
            error!(Unimplemented, "the plugin lacks the function {name}")
        })
    }

    /// Calls one of the plugin's functions, and returns the arguments with the outputs filled in.
    ///
    /// # Safety
    /// The pointers among the arguments must be what the header asks for.
    pub(super) unsafe fn call<T: Call>(&self, fields: T) -> Result<T> {
        let (function, mut arguments) = (self.function::<T>()?, Versioned::new(fields));
        // SAFETY: `T` is the struct of the function at its index, and an error is ours to free.
        unsafe { self.take_error(function((&raw mut arguments).cast())) }?;
        Ok(arguments.fields)
    }

    /// Like [`call`](Self::call), for the two functions that return nothing.
    unsafe fn call_void<T: Call>(&self, fields: T) -> Result<T> {
        type Procedure = unsafe extern "C" fn(Object);
        let (function, mut arguments) = (self.function::<T>()?, Versioned::new(fields));
        // SAFETY: `Procedure` is the function's real type, and the caller vouches for the pointers.
        unsafe {
            std::mem::transmute::<Function, Procedure>(function)((&raw mut arguments).cast())
        };
        Ok(arguments.fields)
    }

    /// # Safety
    /// `error` must be null, or one of this plugin's that nothing else owns.
    pub(super) unsafe fn take_error(&self, error: Object) -> Result<()> {
        if error.is_null() {
            return Ok(());
        }
        let mut code_query = Versioned::new(ErrorGetCode { error, code: 0 });
        // SAFETY: the error and its message live until the error is destroyed, which is after both
        // are read.
        let (message, second) = unsafe {
            let message = self.call_void(ErrorMessage { error, ..Default::default() })?;
            (message.message.text(), self.function::<ErrorGetCode>()?((&raw mut code_query).cast()))
        };
        for error in [error, second].into_iter().filter(|error| !error.is_null()) {
            // SAFETY: both errors are ours, and are not used again.
            unsafe { self.call_void(ErrorDestroy { error }) }?;
        }
        Err(Error::new(Code::from_number(code_query.fields.code), message))
    }

    /// Frees an object. Nothing can be done about a failure.
    ///
    /// # Safety
    /// The object must be alive, and must not be used again.
    pub(super) unsafe fn destroy<T: Call>(&self, fields: T) {
        // SAFETY: the caller vouches for the object.
        if let Err(error) = unsafe { self.call(fields) } {
            tracing::warn!(%error, "a plugin could not free an object");
        }
    }

    pub fn attributes(&self) -> Vec<(String, Setting)> {
        // SAFETY: the attributes last as long as the library.
        unsafe {
            self.call(PluginAttributes::default())
                .map_or_else(|_| Vec::new(), |call| Setting::read_all(&call.attributes))
        }
    }
}
