//! A device's containers of variables, tables and whatever else outlives a run.

use std::any::{Any, TypeId, type_name};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::error::{Error, Result, ensure, error};
use crate::tensor::Variable;

type Resource = Arc<dyn Any + Send + Sync>;

/// Named containers, each holding shared resources by type and name.
///
/// The empty container name stands for the default container, which is named after the device's
/// job. A resource that is deleted lives on for whoever still holds it.
pub struct Resources {
    default_container: String,
    /// Once the device has gone, this holds the reason.
    containers: Mutex<Result<Containers>>,
}

type Containers = BTreeMap<String, Container>;

#[derive(Default)]
struct Container {
    resources: BTreeMap<(String, TypeId), Resource>,
    /// The variables, by name and model. The model's compiled functions own them, so they go when
    /// the model is dropped.
    variables: BTreeMap<(String, Uuid), Weak<Variable>>,
}

impl Container {
    /// Empties the container, and returns the contents to drop. Compiled functions keep their
    /// variables, which therefore only lose their values.
    fn clear(&mut self) -> impl Send + use<> {
        let values: Vec<_> = self
            .variables
            .values()
            .filter_map(Weak::upgrade)
            .map(|variable| variable.replace(None))
            .collect();
        (std::mem::take(&mut self.resources), values)
    }
}

impl Resources {
    pub(crate) fn new(default_container: &str) -> Self {
        Self {
            default_container: default_container.to_owned(),
            containers: Mutex::new(Ok(Containers::new())),
        }
    }

    /// The name of the default container.
    pub fn default_container(&self) -> &str {
        &self.default_container
    }

    /// Resources are users' types, so they are dropped only after this has released the lock.
    fn with<R>(&self, container: &str, access: impl FnOnce(&mut Container) -> R) -> Result<R> {
        let name = if container.is_empty() { &self.default_container } else { container };
        let mut containers = self.containers.lock();
        let containers = containers.as_mut().map_err(|gone| gone.clone())?;
        let container = containers.entry(name.to_owned()).or_default();
        let result = access(container);
        if container.resources.is_empty() && container.variables.is_empty() {
            containers.remove(name);
        }
        Ok(result)
    }

    /// Adds a resource, unless the container has one of that type and name.
    pub fn create<T: Any + Send + Sync>(
        &self,
        container: &str,
        name: &str,
        resource: T,
    ) -> Result<Arc<T>> {
        let resource = Arc::new(resource);
        let is_new = Arc::ptr_eq(&self.insert(container, name, &resource)?, &resource);
        ensure!(
            is_new,
            AlreadyExists,
            "container {container:?} already has a {} named {name:?}",
            type_name::<T>()
        );
        Ok(resource)
    }

    /// Finds a resource, or adds one. Callers that race all get the same one, though each of them
    /// may have run `create`.
    pub fn lookup_or_create<T: Any + Send + Sync>(
        &self,
        container: &str,
        name: &str,
        create: impl FnOnce() -> T,
    ) -> Result<Arc<T>> {
        self.lookup(container, name).or_else(|_| self.insert(container, name, &Arc::new(create())))
    }

    /// Returns the resource that has the key afterwards.
    fn insert<T: Any + Send + Sync>(
        &self,
        container: &str,
        name: &str,
        resource: &Arc<T>,
    ) -> Result<Arc<T>> {
        let held = self.with(container, |container| {
            container.resources.entry(key::<T>(name)).or_insert_with(|| resource.clone()).clone()
        })?;
        typed(Some(held), container, name)
    }

    /// Finds a resource.
    pub fn lookup<T: Any + Send + Sync>(&self, container: &str, name: &str) -> Result<Arc<T>> {
        typed(
            self.with(container, |container| container.resources.get(&key::<T>(name)).cloned())?,
            container,
            name,
        )
    }

    /// Takes a resource out of its container.
    pub fn delete<T: Any + Send + Sync>(&self, container: &str, name: &str) -> Result<Arc<T>> {
        typed(
            self.with(container, |container| container.resources.remove(&key::<T>(name)))?,
            container,
            name,
        )
    }

    /// The names of a container's resources, and of the models' variables in it that have a value.
    pub fn names(&self, container: &str) -> Result<Vec<String>> {
        self.with(container, |container| {
            let variables = container
                .variables
                .values()
                .filter_map(Weak::upgrade)
                .filter(|variable| variable.has_value());
            let resources = container.resources.keys().map(|(name, _)| name.clone());
            resources.chain(variables.map(|variable| variable.name.clone())).collect()
        })
    }

    /// Empties a container. Reading one of its variables then fails until it is assigned again.
    pub fn clear(&self, container: &str) {
        // A device that has gone has nothing left to clear.
        drop(self.with(container, Container::clear));
    }

    /// A model's variable, made without a value if this is its first use.
    pub(crate) fn variable(
        &self,
        container: &str,
        name: &str,
        model: Uuid,
    ) -> Result<Arc<Variable>> {
        self.with(container, |container| {
            let entry = container.variables.entry((name.to_owned(), model)).or_default();
            let variable = entry.upgrade().unwrap_or_else(|| Variable::unassigned(name));
            *entry = Arc::downgrade(&variable);
            variable
        })
    }

    /// Like [`variable`](Self::variable), but always a new cell, so that a run which still holds an
    /// earlier one cannot write to it.
    pub(crate) fn new_variable(
        &self,
        container: &str,
        name: &str,
        model: Uuid,
    ) -> Result<Arc<Variable>> {
        let variable = Variable::unassigned(name);
        self.with(container, |container| {
            container.variables.insert((name.to_owned(), model), Arc::downgrade(&variable));
            variable
        })
    }

    /// Forgets the variables of models that are gone.
    pub(crate) fn sweep(&self) {
        if let Ok(containers) = &mut *self.containers.lock() {
            containers.retain(|_, container| {
                container.variables.retain(|_, variable| variable.strong_count() > 0);
                !container.resources.is_empty() || !container.variables.is_empty()
            });
        }
    }

    /// Answers every later use with `reason`, and returns the contents for the caller to drop. The
    /// variables are left to their owners.
    pub(crate) fn close(&self, reason: Error) -> impl Send + use<> {
        std::mem::replace(&mut *self.containers.lock(), Err(reason))
    }
}

fn key<T: Any>(name: &str) -> (String, TypeId) {
    (name.to_owned(), TypeId::of::<T>())
}

fn typed<T: Any + Send + Sync>(
    resource: Option<Resource>,
    container: &str,
    name: &str,
) -> Result<Arc<T>> {
    let resource = resource.and_then(|resource| resource.downcast().ok());
    resource.ok_or_else(|| {
        error!(NotFound, "container {container:?} has no {} named {name:?}", type_name::<T>())
    })
}

impl fmt::Debug for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> =
            self.containers.lock().iter().flat_map(Containers::keys).cloned().collect();
        f.debug_struct("Resources").field("containers", &names).finish_non_exhaustive()
    }
}
