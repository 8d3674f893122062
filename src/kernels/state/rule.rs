//! The arithmetic of each optimizer's step, one element at a time.

use num_traits::Float;

#[derive(Clone, Copy, PartialEq)]
pub enum Rule {
    GradientDescent,
    ProximalGradientDescent,
    Momentum,
    KerasMomentum,
    Adagrad,
    AdagradV2,
    DualAveraging,
    ProximalAdagrad,
    Adadelta,
    Ftrl,
    FtrlV2,
    Adam,
    Amsgrad,
    AdaMax,
    RmsProp,
    CenteredRmsProp,
    AddSign,
    PowerSign,
}

impl Rule {
    /// The boolean attribute that it has, and its default.
    pub fn option(self) -> Option<(&'static str, bool)> {
        match self {
            Self::Momentum | Self::KerasMomentum | Self::Adam => Some(("use_nesterov", false)),
            Self::Adagrad | Self::AdagradV2 => Some(("update_slots", true)),
            Self::Ftrl | Self::FtrlV2 => Some(("multiply_linear_by_lr", false)),
            _ => None,
        }
    }

    /// Updates the variable and its slots, which are as long as the gradient. The scalars are in
    /// the order of the op's inputs.
    pub fn step<T: Float>(
        self,
        option: bool,
        scalars: &[T],
        slots: &mut [&mut [T]],
        gradient: &[T],
    ) {
        let (one, two) = (T::one(), T::one() + T::one());
        let blend =
            |mean: &mut T, value: T, decay: T| *mean = *mean + (value - *mean) * (one - decay);
        match (self, scalars) {
            (Self::GradientDescent, &[rate]) => each(slots, gradient, |[x], g| *x = *x - rate * g),
            (Self::ProximalGradientDescent, &[rate, l1, l2]) => {
                each(slots, gradient, |[x], g| *x = shrink(*x - rate * g, rate, l1, l2));
            }
            (Self::Momentum, &[rate, momentum]) => each(slots, gradient, |[x, sum], g| {
                *sum = *sum * momentum + g;
                *x = *x - if option { g * rate + *sum * momentum * rate } else { *sum * rate };
            }),
            (Self::KerasMomentum, &[rate, momentum]) => each(slots, gradient, |[x, sum], g| {
                *sum = *sum * momentum - g * rate;
                *x = *x + if option { *sum * momentum - g * rate } else { *sum };
            }),
            (Self::Adagrad | Self::AdagradV2, &[rate, ref epsilon @ ..]) => {
                let epsilon = epsilon.first().copied().unwrap_or(T::zero());
                each(slots, gradient, |[x, squares], g| {
                    *squares = if option { *squares + g * g } else { *squares };
                    *x = *x - g * rate / (squares.sqrt() + epsilon);
                });
            }
            (Self::DualAveraging, &[rate, l1, l2, global_step]) => {
                each(slots, gradient, |[x, sum, squares], g| {
                    (*sum, *squares) = (*sum + g, *squares + g * g);
                    let kept = shrink(*sum, global_step, l1, T::zero());
                    *x = -rate * kept / (l2 * global_step * rate + squares.sqrt());
                })
            }
            (Self::ProximalAdagrad, &[rate, l1, l2]) => each(slots, gradient, |[x, squares], g| {
                *squares = *squares + g * g;
                let rate = rate / squares.sqrt();
                *x = shrink(*x - rate * g, rate, l1, l2);
            }),
            (Self::Adadelta, &[rate, decay, epsilon]) => {
                each(slots, gradient, |[x, squares, steps], g| {
                    blend(squares, g * g, decay);
                    let step = (*steps + epsilon).sqrt() / (*squares + epsilon).sqrt() * g;
                    *x = *x - step * rate;
                    blend(steps, step * step, decay);
                })
            }
            (Self::Ftrl | Self::FtrlV2, &[rate, l1, l2, ref shrinkage @ .., power]) => {
                let shrinkage = shrinkage.first().copied().unwrap_or(T::zero());
                let root = |sum: T| if power == -one / two { sum.sqrt() } else { sum.powf(-power) };
                let (times, over) = if option { (rate, one) } else { (one, rate) };
                each(slots, gradient, |[x, squares, linear], g| {
                    let (before, after) = (root(*squares), root(*squares + g * g));
                    *linear =
                        *linear + (g + two * shrinkage * *x) * times - (after - before) / over * *x;
                    let kept =
                        (l1 * times * sign(*linear) - *linear) / (after / over + two * l2 * times);
                    *x = if linear.abs() > l1 * times { kept } else { T::zero() };
                    *squares = *squares + g * g;
                });
            }
            (Self::Adam, &[power1, power2, rate, beta1, beta2, epsilon]) => {
                let rate = rate * (one - power2).sqrt() / (one - power1);
                each(slots, gradient, |[x, m, v], g| {
                    blend(m, g, beta1);
                    blend(v, g * g, beta2);
                    let step = if option { g * (one - beta1) + beta1 * *m } else { *m };
                    *x = *x - step * rate / (v.sqrt() + epsilon);
                });
            }
            (Self::Amsgrad, &[power1, power2, rate, beta1, beta2, epsilon]) => {
                let rate = rate * (one - power2).sqrt() / (one - power1);
                each(slots, gradient, |[x, m, v, most], g| {
                    blend(m, g, beta1);
                    blend(v, g * g, beta2);
                    *most = most.max(*v);
                    *x = *x - *m * rate / (most.sqrt() + epsilon);
                });
            }
            (Self::AdaMax, &[power1, rate, beta1, beta2, epsilon]) => {
                each(slots, gradient, |[x, m, v], g| {
                    blend(m, g, beta1);
                    *v = (beta2 * *v).max(g.abs());
                    *x = *x - rate / (one - power1) * (*m / (*v + epsilon));
                })
            }
            (Self::RmsProp, &[rate, decay, momentum, epsilon]) => {
                each(slots, gradient, |[x, squares, sum], g| {
                    blend(squares, g * g, decay);
                    *sum = *sum * momentum + g * rate / (*squares + epsilon).sqrt();
                    *x = *x - *sum;
                })
            }
            (Self::CenteredRmsProp, &[rate, decay, momentum, epsilon]) => {
                each(slots, gradient, |[x, mean, squares, sum], g| {
                    blend(squares, g * g, decay);
                    blend(mean, g, decay);
                    *sum = *sum * momentum + g * rate / (*squares - *mean * *mean + epsilon).sqrt();
                    *x = *x - *sum;
                });
            }
            (Self::AddSign | Self::PowerSign, &[rate, base, sign_decay, decay]) => {
                each(slots, gradient, |[x, m], g| {
                    *m = *m * decay + g * (one - decay);
                    let agreement = sign_decay * sign(g) * sign(*m);
                    let scale = if self == Self::AddSign {
                        base + agreement
                    } else {
                        (base * agreement).exp()
                    };
                    *x = *x - rate * scale * g;
                })
            }
            _ => unreachable!("an op's arity fixes the number of its scalars"),
        }
    }
}

#[inline]
fn each<T: Copy, const N: usize>(
    slots: &mut [&mut [T]],
    gradient: &[T],
    update: impl Fn([&mut T; N], T),
) {
    let slots: &mut [_; N] = slots.try_into().expect("an op's arity fixes the number of its slots");
    let mut slots = slots.each_mut().map(|slot| &mut slot[..gradient.len()]);
    for (at, &g) in gradient.iter().enumerate() {
        update(slots.each_mut().map(|slot| &mut slot[at]), g);
    }
}

fn sign<T: Float>(x: T) -> T {
    if x.is_zero() { x } else { x.signum() }
}

/// The proximal step of L1 and L2 regularization.
fn shrink<T: Float>(x: T, rate: T, l1: T, l2: T) -> T {
    let x = if l1 > T::zero() { sign(x) * (x.abs() - rate * l1).max(T::zero()) } else { x };
    x / (T::one() + l2 * rate)
}
