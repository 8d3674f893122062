//! The flags that say where and how the APIs are served.

use std::time::Duration;

use axum::Router;
use bytesize::ByteSize;
use clap::Args;
use futures::FutureExt;
use futures::future::BoxFuture;
use tensorcast::repository::Repository;
use tensorcast::server::{Api, Listener, Tls};
use tensorcast::{CancellationToken, Result};

use super::values::{Switch, given, invalid};

const QUICK_START_REST_PORT: u16 = 8501;

#[derive(Args)]
#[command(next_help_heading = "APIs", rename_all = "snake_case")]
pub struct PortFlags {
    /// The address to listen on, such as 0.0.0.0 in a container
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// The gRPC port; 0 for none, or "any" for a free one
    #[arg(long, value_name = "PORT", default_value = "8500", value_parser = port)]
    port: Port,
    /// The REST port, likewise [default: 8501 with MODEL, or else 0]
    #[arg(long, value_name = "PORT", value_parser = port)]
    rest_api_port: Option<Port>,
    /// Serve gRPC on this Unix socket too
    #[arg(long, value_name = "PATH")]
    grpc_socket_path: Option<String>,
    /// An SSLConfig in text, with which gRPC is served over TLS
    #[arg(long, value_name = "FILE")]
    ssl_config_file: Option<String>,
    /// The deadline of each REST request; 0 for none
    #[arg(long, value_name = "MS", default_value = "30000")]
    rest_api_timeout_in_ms: u32,
    /// Let any web page call the REST API
    #[arg(long, switch("false"))]
    rest_api_enable_cors_support: bool,
    /// Put the values of gRPC replies in tensor_content
    #[arg(long, switch("false"))]
    enable_serialization_as_tensor_content: bool,
    /// Of these, grpc.max_receive_message_length and grpc.max_connection_age_ms have an effect
    #[arg(long, value_name = "NAME=VALUE,...")]
    grpc_channel_arguments: Option<String>,
    /// The largest request
    #[arg(long = "max-request-size", value_name = "SIZE", default_value = "256MiB")]
    max_request_size: ByteSize,
    /// How long a client may stall while it sends a request or reads a reply
    #[arg(long = "client-timeout", value_name = "TIME", default_value = "10s", value_parser = humantime::parse_duration)]
    client_timeout: Duration,
    /// Serve HandleReloadConfigRequest, with which any client can have any folder loaded
    #[arg(long = "allow-reload")]
    allow_reload: bool,
}

/// The port to bind, if any.
#[derive(Clone, Copy)]
struct Port(Option<u16>);

fn port(text: &str) -> Result<Port, std::num::ParseIntError> {
    match text {
        "any" => Ok(Port(Some(0))),
        _ => text.parse().map(|number| Port((number != 0).then_some(number))),
    }
}

/// The flags, and the files that they name.
pub struct Ports {
    flags: PortFlags,
    rest_port: Option<u16>,
    tls: Option<Tls>,
    max_message_size: Option<u64>,
    max_connection_age: Option<Duration>,
}

pub struct Server {
    pub protocol: &'static str,
    pub address: String,
    pub serving: BoxFuture<'static, ()>,
}

impl PortFlags {
    pub fn read(self, is_quick_start: bool) -> Result<Ports> {
        let rest_port = self
            .rest_api_port
            .map_or(is_quick_start.then_some(QUICK_START_REST_PORT), |port| port.0);
        if rest_port.or(self.port.0).is_none() && given(&self.grpc_socket_path).is_none() {
            return Err(invalid(
                "nothing would be served; give --port, --rest_api_port or --grpc_socket_path",
            ));
        }
        if rest_port == self.port.0 && rest_port > Some(0) {
            return Err(invalid("--port and --rest_api_port must differ"));
        }
        let (mut max_message_size, mut max_connection_age) = (None, None);
        for argument in
            given(&self.grpc_channel_arguments).into_iter().flat_map(|it| it.split_terminator(','))
        {
            let malformed = || {
                invalid(format!(
                    "--grpc_channel_arguments has {argument:?}, which is not NAME=NUMBER"
                ))
            };
            let (name, value) = argument.split_once('=').ok_or_else(malformed)?;
            // To gRPC, a negative number means no limit.
            let number = || {
                value
                    .parse::<i64>()
                    .map(|it| it.try_into().unwrap_or(u64::MAX))
                    .map_err(|_| malformed())
            };
            match name.trim() {
                "grpc.max_receive_message_length" => {
                    max_message_size = Some(number()?.min(i32::MAX as u64))
                }
                "grpc.max_connection_age_ms" => {
                    max_connection_age = Some(Duration::from_millis(number()?))
                }
                name => tracing::info!("{name:?} in --grpc_channel_arguments has no effect"),
            }
        }
        let tls = given(&self.ssl_config_file).map(Tls::read).transpose()?;
        if tls.is_some() && rest_port.is_some() {
            tracing::info!(
                "--ssl_config_file is for gRPC alone, as in TensorFlow Serving; REST has no TLS"
            );
        }
        Ok(Ports { flags: self, rest_port, tls, max_message_size, max_connection_age })
    }
}

impl Ports {
    pub fn api(&self, repository: Repository) -> Api {
        let flags = &self.flags;
        let timeout = Duration::from_millis(flags.rest_api_timeout_in_ms.into());
        Api::new(repository)
            .max_request_size(flags.max_request_size.as_u64())
            .read_timeout(flags.client_timeout)
            .rest_timeout(Some(timeout).filter(|it| !it.is_zero()))
            .cors(flags.rest_api_enable_cors_support)
            .tensor_content(flags.enable_serialization_as_tensor_content)
            .allow_reload(flags.allow_reload)
    }

    /// Binds every socket. The REST port has `routes` too.
    pub async fn listen(
        &self,
        api: &Api,
        routes: Router,
        stop: &CancellationToken,
    ) -> Result<Vec<Server>> {
        let (mut grpc_listeners, mut servers) = (Vec::new(), Vec::new());
        if let Some(port) = self.flags.port.0 {
            grpc_listeners.push(self.tcp(port).await?);
        }
        if let Some(path) = given(&self.flags.grpc_socket_path) {
            #[cfg(unix)]
            grpc_listeners.push((Listener::unix(path).await?, format!("unix:{path}")));
            #[cfg(not(unix))]
            return Err(invalid(format!(
                "--grpc_socket_path={path} needs a system with Unix sockets"
            )));
        }
        let grpc =
            self.max_message_size.into_iter().fold(api.clone(), Api::max_request_size).grpc();
        for (listener, address) in grpc_listeners {
            let listener = self.tls.clone().into_iter().fold(listener, Listener::tls);
            let listener =
                self.max_connection_age.into_iter().fold(listener, Listener::max_connection_age);
            let listener = listener.client_timeout(self.flags.client_timeout);
            let serving = listener.serve(grpc.clone(), stop.clone().cancelled_owned()).boxed();
            servers.push(Server { protocol: "gRPC", address, serving });
        }
        if let Some(port) = self.rest_port {
            let (listener, address) = self.tcp(port).await?;
            let listener = listener.client_timeout(self.flags.client_timeout);
            // Without `with_state`, axum would prepare the routes again for each request.
            let routes = routes.fallback_service(api.rest()).with_state(());
            let serving = listener.serve(routes, stop.clone().cancelled_owned()).boxed();
            servers.push(Server {
                protocol: "REST",
                address: format!("http://{address}"),
                serving,
            });
        }
        Ok(servers)
    }

    async fn tcp(&self, port: u16) -> Result<(Listener, String)> {
        let host = &self.flags.host;
        let address = match host.parse::<std::net::Ipv6Addr>() {
            Ok(_) => format!("[{host}]:{port}"),
            Err(_) => format!("{host}:{port}"),
        };
        let listener = Listener::tcp(&address).await?;
        let bound = listener.address().map_or(address, |bound| bound.to_string());
        Ok((listener, bound))
    }
}
