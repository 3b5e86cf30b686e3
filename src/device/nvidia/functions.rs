//! Tables of C functions, from libraries that are opened at run time.

/// Declares a table of a library's functions. Its `bind` looks them all up, so that a library that
/// lacks one is refused when it is opened, not in the middle of a run.
macro_rules! functions {
    (
        $table:ident;
        $($field:ident = $symbol:ident($($input:ty),*) -> $output:ty;)*
    ) => {
        pub struct $table {
            $(pub $field: unsafe extern "C" fn($($input),*) -> $output,)*
            /// A bare file name if the system's loader found it.
            pub path: std::path::PathBuf,
            _library: libloading::Library,
        }

        impl $table {
            /// The error completes a sentence whose subject is the library's path.
            fn bind(library: libloading::Library, path: &std::path::Path) -> Result<Self, String> {
                // SAFETY: each type is that of the library's header.
                $(let $field = *unsafe { library.get(stringify!($symbol)) }
                    .map_err(|_| concat!("is too old to have ", stringify!($symbol)))?;)*
                Ok(Self { $($field,)* path: path.into(), _library: library })
            }
        }
    };
}

pub(super) use functions;
