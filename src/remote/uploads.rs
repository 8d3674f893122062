//! Uploads weights and immutable tables to a worker, once each.

use std::sync::Arc;

use super::Session;
use super::value::RemoteValue;
use crate::error::Result;
use crate::kernels::Table;
use crate::tensor::Tensor;

impl Session {
    /// Uploads a tensor or a table that never changes, unless the worker has an identical one.
    pub(super) async fn constant(
        self: &Arc<Self>,
        device: &Arc<str>,
        value: &Tensor,
    ) -> Result<Arc<RemoteValue>> {
        let table = value.opaque::<Table>();
        let parts =
            table.map_or_else(|| Ok(vec![value.clone()]), |table| table.export().map(Vec::from))?;
        let digest = self.uploads.digest((device, table.is_some()), &parts);
        if let Some(known) = self.uploads.get(digest) {
            return Ok(known);
        }
        let new = Arc::new(match table {
            Some(table) => RemoteValue::table(self.clone(), table).await?,
            None => RemoteValue::put(self.clone(), device.clone(), value.clone()).await?,
        });
        self.uploads.insert(digest, &new);
        Ok(new)
    }
}
