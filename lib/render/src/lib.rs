//! Charts and tables. A chart is described once, and drawn for the terminal or as SVG.

mod chart;
mod roofline;
mod svg;
mod table;
mod terminal;

pub use chart::{Axis, Chart, Figure, Line, Matrix, Scale};
pub use roofline::{roofline_charts, roofline_plot, roofline_svg, roofline_text};
pub use svg::svg;
pub use table::{printable, table};
pub use terminal::plot;
