//! The layouts that we use from `pjrt_c_api.h`, as of version 0.81. The layouts hold up to 0.115 at
//! least.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

/// Any of a plugin's objects.
pub type Object = *mut c_void;

/// Every struct begins with its size and a list of extensions.
///
/// Later versions add fields at the end, for which zero is the default, and a plugin may refuse a
/// struct that is smaller than its own. So each of our structs is followed by room for later
/// fields.
#[repr(C)]
pub struct Versioned<T> {
    size: usize,
    extensions: Object,
    pub fields: T,
    later_fields: [usize; 16],
}

impl<T> Versioned<T> {
    pub fn new(fields: T) -> Self {
        Self { size: size_of::<Self>(), extensions: null_mut(), fields, later_fields: [0; 16] }
    }
}

/// What `GetPjrtApi` points to. The functions follow it, up to `size`.
#[repr(C)]
pub struct ApiHeader {
    pub size: usize,
    pub extensions: *const Extension,
    version_size: usize,
    version_extensions: Object,
    pub major: c_int,
    pub minor: c_int,
}

/// The start of each of a table's extensions.
#[repr(C)]
pub struct Extension {
    size: usize,
    pub kind: c_int,
    pub next: *const Extension,
}

/// The kind of the extension for a GPU's custom calls.
pub const GPU_EXTENSION: c_int = 0;

/// The arguments of one function of the table.
pub trait Call: Default {
    const INDEX: usize;
}

macro_rules! calls {
    ($($index:literal $name:ident { $($field:ident: $type:ty),* $(,)? })+) => {$(
        #[repr(C)]
        #[derive(Default)]
        pub struct $name { $(pub $field: $type),* }

        impl Call for $name {
            const INDEX: usize = $index;
        }
    )+};
}

calls! {
    0 ErrorDestroy { error: Object }
    1 ErrorMessage { error: Object, message: Array<u8> }
    2 ErrorGetCode { error: Object, code: c_int }
    3 PluginInitialize {}
    4 PluginAttributes { attributes: Array<NamedValue> }
    5 EventDestroy { event: Object }
    9 EventOnReady { event: Object, callback: Option<Callback>, context: Object }
    10 ClientCreate {
        options: Array<NamedValue>, store_callbacks: [usize; 4], client: Object,
        later_store_callback: [usize; 2],
    }
    11 ClientDestroy { client: Object }
    12 ClientPlatformName { client: Object, name: Array<u8> }
    14 ClientPlatformVersion { client: Object, version: Array<u8> }
    16 ClientAddressableDevices { client: Object, devices: Array<Object> }
    20 ClientCompile {
        client: Object, program: *const Versioned<Program>, options: Array<u8>, executable: Object,
    }
    22 ClientBufferFromHostBuffer {
        client: Object, data: *const u8, element: c_int, dims: Array<i64>, strides: Array<i64>,
        semantics: c_int, device: Object, memory: Object, layout: Object, done: Object,
        buffer: Object,
    }
    23 DescriptionId { description: Object, id: c_int }
    25 DescriptionAttributes { description: Object, count: usize, attributes: *const NamedValue }
    26 DescriptionKind { description: Object, kind: Array<u8> }
    29 DeviceGetDescription { device: Object, description: Object }
    34 DeviceMemoryStats {
        device: Object, in_use: i64, peak: Optional, allocations: Optional, largest: Optional,
        limit: Optional, others: [Optional; 6],
    }
    40 ExecutableDestroy { executable: Object }
    44 ExecutableNumOutputs { executable: Object, count: usize }
    50 LoadedExecutableDestroy { loaded: Object }
    51 LoadedExecutableGetExecutable { loaded: Object, executable: Object }
    55 LoadedExecutableExecute {
        loaded: Object, options: *mut Versioned<ExecuteOptions>, arguments: *const *const Object,
        devices: usize, argument_count: usize, outputs: *const *mut Object, events: *mut Object,
        device: Object,
    }
    58 BufferDestroy { buffer: Object }
    59 BufferElementType { buffer: Object, element: c_int }
    60 BufferDimensions { buffer: Object, dims: Array<i64> }
    70 BufferToHostBuffer {
        buffer: Object, layout: *const Versioned<MemoryLayout>, destination: *mut u8, size: usize,
        event: Object,
    }
    96 ExecutableGetCompiledMemoryStats {
        executable: Object, code: i64, arguments: i64, outputs: i64, aliases: i64, scratch: i64,
        others: [i64; 6],
    }
}

/// The last function that we cannot do without.
pub const LAST_REQUIRED: usize = BufferToHostBuffer::INDEX;

pub type Callback = unsafe extern "C" fn(error: Object, context: Object);

/// A pointer and a length, which the header spells as two fields.
#[repr(C)]
pub struct Array<T> {
    pub start: *const T,
    pub len: usize,
}

impl<T> Array<T> {
    /// # Safety
    /// The elements must stay valid for `'a`.
    pub unsafe fn read<'a>(&self) -> &'a [T] {
        if self.start.is_null() {
            return &[];
        }
        // SAFETY: the caller vouches for the elements.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl Array<u8> {
    /// # Safety
    /// The bytes must be valid.
    pub unsafe fn text(&self) -> String {
        // SAFETY: the bytes are copied at once.
        String::from_utf8_lossy(unsafe { self.read() }).into_owned()
    }
}

impl<T> From<&[T]> for Array<T> {
    fn from(items: &[T]) -> Self {
        Self { start: items.as_ptr(), len: items.len() }
    }
}

impl<T> Default for Array<T> {
    fn default() -> Self {
        Self { start: std::ptr::null(), len: 0 }
    }
}

#[repr(C)]
#[derive(Default)]
pub struct Optional {
    pub value: i64,
    pub is_set: u8,
}

/// Named values come in arrays, so the struct has no room for later fields.
#[repr(C)]
pub struct NamedValue {
    pub size: usize,
    pub extensions: Object,
    pub name: Array<u8>,
    pub kind: c_int,
    pub value: Scalar,
    pub len: usize,
}

#[repr(C)]
pub union Scalar {
    pub text: *const u8,
    pub int: i64,
    pub ints: *const i64,
    pub float: f32,
    pub flag: u8,
}

#[repr(C)]
pub struct Program {
    pub code: Array<u8>,
    pub format: Array<u8>,
}

#[repr(C)]
#[derive(Default)]
pub struct ExecuteOptions {
    callbacks: [usize; 4],
    launch_id: c_int,
    kept_arguments: Array<i64>,
    others: [usize; 5],
}

impl ExecuteOptions {
    pub fn keeping(arguments: &[i64]) -> Self {
        Self { kept_arguments: arguments.into(), ..Self::default() }
    }
}

/// The tiled form of `PJRT_Buffer_MemoryLayout`, with no tiles.
#[repr(C)]
pub struct MemoryLayout {
    tiled_size: usize,
    extensions: Object,
    minor_to_major: Array<i64>,
    tiles: [usize; 3],
    /// The layout's kind and its padding, which are zero for the tiled form.
    kind: usize,
}

impl MemoryLayout {
    pub fn new(minor_to_major: &[i64]) -> Self {
        Self {
            tiled_size: std::mem::offset_of!(Self, kind),
            extensions: null_mut(),
            minor_to_major: minor_to_major.into(),
            tiles: [0; 3],
            kind: 0,
        }
    }
}
