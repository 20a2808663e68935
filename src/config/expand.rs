//! The macro that turns the [table of settings](super::table) into types and setters.

macro_rules! settings {
    (
        $($group:ident {$(
            $(#[$doc:meta])*
            $name:ident($argument:ident: $given:ty $(as $convert:expr)?): $stored:ty = $default:expr
            $(, check $check:ident)?
            $(, then $then:ident)?
            $(, $(#[$off_doc:meta])+ off $off:ident)?;
        )*})*
        [$($extra:ident: $extra_type:ty),*]
    ) => {
        /// The settings that one level gives. A field is `None` if the level leaves it to the next.
        /// An inner `None` turns the setting off.
        #[derive(Clone, Debug, Default)]
        pub(crate) struct Layer {
            $($(pub(crate) $name: Option<$stored>,)*)*
            $(pub(crate) $extra: Option<$extra_type>,)*
        }

        impl Layer {
            /// This layer, with what it leaves unset taken from `base`.
            pub(crate) fn or(&self, base: &Self) -> Self {
                Self {
                    $($($name: self.$name.as_ref().or(base.$name.as_ref()).cloned(),)*)*
                    $($extra: self.$extra.as_ref().or(base.$extra.as_ref()).cloned(),)*
                }
            }

            /// Runs the `check` of each row that the layer sets.
            pub(crate) fn check_rows(&self) -> Result<(), ConfigError> {
                $($($(self.$name.iter().try_for_each(|value| $check(stringify!($name), value))?;)?)*)*
                Ok(())
            }
        }

        /// The settings that apply to a request, with all levels and the defaults combined.
        #[derive(Clone, Debug)]
        pub(crate) struct Settings {
            $($(pub(crate) $name: $stored,)*)*
            pub(crate) given: Given,
            $(pub(crate) $extra: Option<$extra_type>,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($($name: $default,)*)* $($extra: None,)* given: Given::default() }
            }
        }

        impl Settings {
            /// These settings, with those that `layer` gives in their place.
            pub(crate) fn with(&self, layer: &Layer) -> Self {
                Self {
                    $($($name: layer.$name.as_ref().unwrap_or(&self.$name).clone(),)*)*
                    $($extra: layer.$extra.as_ref().or(self.$extra.as_ref()).cloned(),)*
                    given: self.given,
                }
                .derive_times(layer)
            }
        }

        $(
            /// Gives this group's setters to a type that has `fn layer(&mut self) -> &mut Layer`.
            macro_rules! $group {
                ($level:ty) => {
                    const _: () = {
                        #[allow(unused_imports)]
                        use crate::config::table::*;

                        impl $level {$(
                            $(#[$doc])*
                            pub fn $name(mut self, $argument: $given) -> Self {
                                $(let $argument = $convert;)?
                                self.layer().$name = Some($argument.into());
                                $(self.layer().$then();)?
                                self
                            }

                            $(
                                $(#[$off_doc])+
                                pub fn $off(mut self) -> Self {
                                    self.layer().$name = Some(None);
                                    self
                                }
                            )?
                        )*}
                    };
                };
            }
            pub(crate) use $group;
        )*

        /// Calls a macro with the names and types of each group.
        #[cfg(feature = "serde")]
        macro_rules! with_keys {
            ($declare:ident) => {
                $declare! { $($group: { $($name: $stored,)* })* }
            };
        }
        #[cfg(feature = "serde")]
        pub(crate) use with_keys;
    };
}

pub(crate) use settings;
