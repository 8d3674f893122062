//! Tensors that go from one worker straight to another.

use std::sync::Arc;
use std::time::Duration;

use super::value::{Claim, Value, operation, typed};
use super::{Session, wire};
use crate::error::Result;
use crate::proto::AttrKind;
use crate::proto::eager::{Empty, NO_HANDLES, RecvTensorRequest, method};

/// How long we ask for a tensor that may have been taken already.
const COLLECTION: Duration = Duration::from_secs(10);

impl Value {
    /// A copy on another worker, which fetches it from this one if it can.
    pub async fn copy_to(&self, to: &Arc<Session>) -> Result<Self> {
        wire::ensure_can_cross(self.dtype)?;
        let (from, device) = (&self.session, Arc::from(to.host_cpu.name.as_str()));
        from.introduce(to).await?;
        to.introduce(from).await?;
        let (claim, sender) = (Claim::new(to, 1), &from.host_cpu);
        let name = format!("copy_{}", claim.op);
        let text = |text: &str| AttrKind::Bytes(text.into());
        let attrs = |dtype: &'static str| {
            [
                (dtype, typed(self.dtype)),
                ("tensor_name", text(&name)),
                ("send_device", text(&sender.name)),
                ("send_device_incarnation", AttrKind::Int(sender.incarnation as i64)),
                ("recv_device", text(&device)),
            ]
        };
        let mut parcel =
            Parcel(from, Some(wire::edge_name(&sender.name, sender.incarnation, &device, &name)));
        from.enqueue(vec![operation(
            NO_HANDLES,
            "_Send",
            &sender.name,
            vec![self.input()],
            attrs("T"),
        )])
        .await?;
        match to
            .enqueue(vec![operation(claim.op, "_Recv", &device, Vec::new(), attrs("tensor_type"))])
            .await
        {
            Ok(_) => {
                parcel.1 = None;
                Ok(claim.confirm_one(&device, self.dtype, &self.shape))
            }
            Err(error) => {
                to.check().and(from.check())?;
                tracing::warn!(%error, from = %from.task, to = %to.task, "a tensor has to pass through the client");
                Self::put(to.clone(), device, self.read_tensor().await?).await
            }
        }
    }
}

/// A tensor that waits on a worker for its receiver. If that never comes, we take it ourselves.
struct Parcel<'a>(&'a Arc<Session>, Option<String>);

impl Drop for Parcel<'_> {
    fn drop(&mut self) {
        let (session, Some(edge)) = (self.0.clone(), &self.1) else { return };
        let (step_id, request_id) = (session.roster.context as i64, 0);
        let request =
            RecvTensorRequest { step_id, rendezvous_key: format!("{edge};0:0"), request_id };
        self.0.attend(async move {
            let taken = session.link.call::<_, Empty>(method::RECV_TENSOR, request);
            drop(tokio::time::timeout(COLLECTION, taken).await);
        });
    }
}
