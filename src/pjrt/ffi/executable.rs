//! Compiled programs.

use std::ptr::null_mut;
use std::sync::Arc;

use prost::Message;

use super::abi::*;
use super::event::Event;
use super::{Buffer, Client, PjrtDevice};
use crate::error::Result;
use crate::proto::xla::CompileOptions;

/// A program that is loaded on one device.
pub struct Executable {
    client: Arc<Client>,
    loaded: Object,
    /// The same program apart from its device. PJRT's queries take this object.
    description: Object,
    outputs: usize,
}

// SAFETY: PJRT's objects may be used from any thread, and from several at once.
unsafe impl Send for Executable {}
// SAFETY: as above.
unsafe impl Sync for Executable {}

impl PjrtDevice {
    /// Compiles an MLIR module, as text or bytecode. This can take seconds.
    pub fn compile(&self, module: &[u8]) -> Result<Executable> {
        let (api, options) = (
            self.client.api,
            CompileOptions::new(&self.client.platform()?.0, self.id).encode_to_vec(),
        );
        let program = Versioned::new(Program { code: module.into(), format: b"mlir"[..].into() });
        let request = ClientCompile {
            client: self.client.raw,
            program: &raw const program,
            options: options[..].into(),
            ..Default::default()
        };
        // SAFETY: the program and the options outlive the call.
        let loaded = unsafe { api.call(request) }?.executable;
        let (client, executable) = (self.client.clone(), null_mut());
        let mut new = Executable { client, loaded, description: executable, outputs: 0 };
        // SAFETY: each object is alive, and `new` destroys them.
        unsafe {
            new.description =
                api.call(LoadedExecutableGetExecutable { loaded, executable })?.executable;
            new.outputs =
                api.call(ExecutableNumOutputs { executable: new.description, count: 0 })?.count;
        }
        Ok(new)
    }
}

impl Executable {
    /// Returns the memory that a run needs beside its arguments and results, if the plugin says.
    pub fn scratch_bytes(&self) -> Option<u64> {
        let request =
            ExecutableGetCompiledMemoryStats { executable: self.description, ..Default::default() };
        // SAFETY: the executable is alive.
        unsafe { self.client.api.call(request) }.ok()?.scratch.try_into().ok()
    }

    /// Starts a run. A short run may be over when this method returns.
    pub fn execute(
        &self,
        arguments: &[&Buffer],
    ) -> Result<(Vec<Buffer>, impl Future<Output = Result<()>> + use<>)> {
        let arguments = Vec::from_iter(arguments.iter().map(|buffer| buffer.raw));
        let (mut outputs, mut event) = (vec![null_mut(); self.outputs], null_mut());
        // A program may ask to overwrite an argument, but ours are weights and users' handles.
        let kept = Vec::from_iter(0..arguments.len() as i64);
        let mut options = Versioned::new(ExecuteOptions::keeping(&kept));
        let (argument_list, output_list) = (arguments.as_ptr(), outputs.as_mut_ptr());
        let request = LoadedExecutableExecute {
            loaded: self.loaded,
            options: &raw mut options,
            arguments: &raw const argument_list,
            devices: 1,
            argument_count: arguments.len(),
            outputs: &raw const output_list,
            events: &raw mut event,
            device: null_mut(),
        };
        // SAFETY: each list has the length that the executable expects or that the request gives.
        // The outputs and the event are ours.
        unsafe {
            self.client.api.call(request)?;
            let outputs = outputs.into_iter().map(|raw| Buffer::own(&self.client, raw));
            Ok((outputs.collect(), Event::own(&self.client, event).ready(())))
        }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: both objects are ours, and null is allowed.
        unsafe {
            self.client.api.destroy(ExecutableDestroy { executable: self.description });
            self.client.api.destroy(LoadedExecutableDestroy { loaded: self.loaded });
        }
    }
}
